// Where a KV head's positions lie, and how they are stored: as floats, or as int8 codes.
#pragma once

#include "gpu/layers/layers.cuh"

namespace fb::layers::attention {

enum Side { kKeys, kValues };

// Eight elements as they are stored.
template <class T>
struct Stored {
  uint4 words[sizeof(T) / 2];

  static FB_DEVICE Stored of(const float (&values)[kVector]) {
    Stored result;
    store_vector(reinterpret_cast<T*>(result.words), values);
    return result;
  }

  FB_DEVICE void widen(float (&values)[kVector], float scale = 1) const {
    load_vector(reinterpret_cast<const T*>(words), values);
#pragma unroll
    for (int e = 0; e < kVector; e++) values[e] *= scale;
  }

  FB_DEVICE uint32_t magnitude() const {
    float values[kVector];
    uint32_t largest = 0;
    widen(values);
#pragma unroll
    for (int e = 0; e < kVector; e++) largest = max(largest, magnitude_bits(values[e]));
    return largest;
  }
};

FB_DEVICE float scale_for(uint32_t magnitude) {
  return __fdiv_rn(__uint_as_float(magnitude), INT8_MAX);
}

// Eight codes. A row of them is aligned only to its scale, which follows it.
struct Codes {
  uint32_t words[2];

  template <class T>
  static FB_DEVICE Codes of(const Stored<T>& stored, float scale) {
    float values[kVector];
    Codes result = {};
    // One step of Newton's rounds each quotient as a division would, unless the scale is tiny.
    const float lift = scale < 0x1p-64f ? 0x1p64f : 1, inverse = __frcp_rn(scale * lift);
    stored.widen(values, lift);
#pragma unroll
    for (int i = 0; i < kVector; i++) {
      const float guess = values[i] * inverse;
      const float code = rintf(fmaf(fmaf(-guess, scale * lift, values[i]), inverse, guess));
      result.words[i / 4] |= uint32_t(fabsf(code) <= INT8_MAX ? int(code) & 0xff : 0) << i % 4 * 8;
    }
    return result;
  }

  template <class T>
  FB_DEVICE Stored<T> times(float scale) const {
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; i++) values[i] = int8_t(words[i / 4] >> i % 4 * 8) * scale;
    return Stored<T>::of(values);
  }
};

// One KV head of the sequence or token blockIdx.z.
template <class T>
struct Line {
  char* bases[2];
  int pieces[2];   // of eight elements, in a position
  int strides[2];  // in bytes
  int length;      // the new token's position
  int masked;      // positions that the mask has
  bool is_quantized, is_consecutive, has_bias;
  const uint8_t* mask = nullptr;
  const int64_t* pages = nullptr;  // each old position's row
  int new_row;

  // `is_usual` is a constant, and leaves out the code for what `fb_attention` has after
  // `workspace`.
  FB_DEVICE Line(const fb_attention& a, int kv_head, bool is_usual = false)
      : pieces{a.head_size / kVector, is_usual ? a.head_size / kVector : a.value_size / kVector},
        is_quantized(!is_usual && a.quantized),
        is_consecutive(!is_usual && a.consecutive),
        has_bias(!is_usual && a.bias.address) {
    const bool is_paged = !is_usual && a.paged;
    int64_t addresses[2], first = kv_head;
    if (is_paged) {
      const fb_kv_pages table = *at<fb_kv_pages>(a.cache);
      const int32_t* starts = global_at<int32_t>(table.starts, blockIdx.z);
      addresses[kKeys] = table.keys, addresses[kValues] = table.values;
      length = masked = max(starts[1] - starts[0] - 1, 0);
      pages = at<int64_t>(table.rows, starts[0]);
      new_row = int(*global_at<int64_t>(table.new_rows, blockIdx.z));
    } else {
      const fb_kv_cache table = *at<fb_kv_cache>(a.cache);
      const int token = is_consecutive ? blockIdx.z : 0, sequence = blockIdx.z - token;
      addresses[kKeys] = table.keys, addresses[kValues] = table.values;
      masked = int(table.length), length = new_row = masked + token;
      if (table.mask) mask = at<uint8_t>(table.mask, sequence * table.mask_stride);
      first = (int64_t(sequence) * a.kv_heads + kv_head) * table.capacity;
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int bytes = pieces[side] * (is_quantized ? sizeof(Codes) : sizeof(Stored<T>)) +
                        (is_quantized ? sizeof(float) : 0);
      bases[side] = global_at<char>(addresses[side], first * bytes);
      strides[side] = is_paged ? bytes * a.kv_heads : bytes;
    }
  }

  FB_DEVICE bool is_plain() const { return !pages && !is_quantized; }
  FB_DEVICE char* row(int side, int index) const {
    return bases[side] + int64_t(index) * strides[side];
  }
  FB_DEVICE float& scale_of(int side, char* row) const {
    return *at<float>(at<Codes>(row, pieces[side]));
  }

  FB_DEVICE uint8_t load_mask(int position) const {
    return mask && (!is_consecutive || position < masked) ? mask[position] : 1;
  }

  // Codes come as the integers that they are, and set `scale`. kPlain leaves out the branches,
  // which keep a run of loads from being in flight together.
  template <bool kPlain>
  FB_DEVICE Stored<T> load(int side, int position, int piece, float& scale) const {
    if (kPlain) return *at<Stored<T>>(row(side, position), piece);
    char* from = row(side, !pages ? position : position < length ? int(pages[position]) : new_row);
    if (!is_quantized) return *at<Stored<T>>(from, piece);
    scale = scale_of(side, from);
    return at<Codes>(from, piece)->template times<T>(1);
  }

  // A piece of the new position. Gives the values that it then stands for.
  FB_DEVICE Stored<T> store(int side, int piece, const Stored<T>& values, float scale) const {
    char* to = side ? row(kValues, new_row) : row(kKeys, new_row);
    if (!is_quantized) {
      *at<Stored<T>>(to, piece) = values;
      return values;
    }
    const Codes codes = Codes::of(values, scale);
    *at<Codes>(to, piece) = codes;
    if (!piece) *at<float>(at<Codes>(to, side ? pieces[kValues] : pieces[kKeys])) = scale;
    return codes.times<T>(scale);
  }

  // By threads of a block.
  FB_DEVICE void prefetch(int first, int count, int thread, int threads) const {
    constexpr int kBytes = 64;
#pragma unroll
    for (int side = 0; side < 2; side++)
#pragma unroll 1
      for (int i = thread * kBytes; !pages && i < count * strides[side]; i += threads * kBytes)
        prefetch_l2(row(side, first) + i);
  }
};

// In units of log 2. `head` is a query's.
FB_DEVICE float bias_of(const fb_attention& a, int head, int position) {
  const int64_t index = fb_offset_of(&a.bias, 0, blockIdx.z, head, position);
  return load_any(at<char>(a.bias.address), fb_dtype(a.bias.element), index) * kLog2e;
}

}  // namespace fb::layers::attention
