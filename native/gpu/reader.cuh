// Reads a weight eight elements at a time, for the kernels that take every shape.
// Fetching and decoding are separate steps, so that a kernel can have many fetches in flight.
#pragma once

#include "gpu/scales.cuh"

namespace fb {

constexpr int kPiece = 8;

// What a reader keeps in shared memory.
struct Tables {
  float levels[FB_TABLE_LEVELS];
  float nested_levels[FB_TABLE_LEVELS];
  float nested_offset;
};

// Any format and alignment.
struct Reader {
  static constexpr bool kWholeWords = false;

  // Eight adjacent elements, still encoded. Unless the weight is `aligned`, only their place.
  struct Piece {
    union {
      struct {
        uint2 codes;
        float scale;
        float offset;  // the zero point or the min
      } stored;
      struct {
        int64_t row, end;  // `end` is past the last column that exists, or 0 if none does
      } place;
    };
  };

  fb_weight w;
  Scales scales;
  int block_shift;
  int nested_shift;
  bool aligned;  // a piece is one load from one block
  bool simple;   // and its block has only a scale, which is found without a division

  explicit Reader(const fb_weight& weight)
      : w(weight),
        scales(w),
        block_shift(shift_of(w.blocksize)),
        nested_shift(w.nested_blocksize ? shift_of(w.nested_blocksize) : 0),
        aligned(w.parts[FB_CODES] % kPiece == 0 && w.parts[FB_HIGH_CODES] % 2 == 0 &&
                w.cols % kPiece == 0 && w.blocksize % kPiece == 0 && !w.format.permuted &&
                !fb_is_trellis(&w)),
        simple(fb_has_simple_scales(&w) && nested_shift >= 0 &&
               (w.format.flat ? block_shift >= 0 : w.blocksize == w.cols)) {}

  // The block synchronizes between this and decoding.
  FB_DEVICE void fill(Tables& tables) const {
    for (int code = threadIdx.x; code < fb_level_count(&w); code += blockDim.x)
      tables.levels[code] = fb_level(&w, code);
  }

  // `col` is a multiple of 8. Past the end of the row, or if the row does not `exist`, elements
  // decode to values that are finite if the row's own are.
  FB_DEVICE Piece fetch(int64_t row, int64_t col, bool exists) const {
    Piece piece = {};
    if (!exists || col >= w.cols) return piece;
    if (!aligned) return piece.place = {row, fb_min(col + kPiece, w.cols)}, piece;
    const uint64_t index = row * w.cols + col;
    piece.stored.codes = codes_at(index);
    if (simple) {
      const uint64_t block = w.format.flat ? index >> block_shift : row;
      piece.stored.scale = scales.at(block, block >> nested_shift);
    } else {
      const float2 factors = factors_at(row, col);
      piece.stored.scale = factors.x, piece.stored.offset = factors.y;
    }
    return piece;
  }

  FB_DEVICE void decode(const Tables& tables, const Piece& piece, float (&values)[kPiece]) const {
    if (!aligned) {
      const Values decoded = decode_unaligned(piece.place.row, piece.place.end);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = decoded.each[i];
      return;
    }
    const auto [codes, scale, offset] = piece.stored;
    look_up(tables, codes, values);
    if (simple) {
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = FB_MUL(FB_MUL(values[i], scale), w.format.gain);
    } else {
      const fb_factors factors = {scale, w.format.mins ? 0 : offset,
                                  w.format.mins ? offset : -0.0f};
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = fb_apply(values[i], factors, w.format.gain);
    }
  }

  // Of the piece that starts with this element of an `aligned` weight.
  FB_DEVICE uint2 codes_at(uint64_t index) const {
    if (fb_is_narrow(&w)) return narrow_codes_at(index);
    if (!fb_is_4bit(&w)) return reinterpret_cast<const uint2*>(w.parts[FB_CODES])[index / kPiece];
    return {reinterpret_cast<const uint32_t*>(w.parts[FB_CODES])[index / kPiece], 0};
  }

  // Its fields in the planes of 4, 2 and 1.
  FB_DEVICE uint3 planes_at(uint64_t index) const {
    auto plane = [&](auto fields, int width) -> uint32_t {
      const uintptr_t part = w.parts[fb_plane_part(w.format.bits, width)];
      return w.format.bits & width ? reinterpret_cast<const decltype(fields)*>(part)[index / kPiece]
                                   : 0;
    };
    return {plane(uint32_t(), 4), plane(uint16_t(), 2), plane(uint8_t(), 1)};
  }

  // Those as a byte for each code.
  FB_DEVICE uint2 merged(uint3 planes) const {
    const int bits = w.format.bits;
    uint2 codes = {};
    if (bits & 4)
      codes = {__byte_perm(planes.x, planes.x >> 4, 0x5140) & 0x0f0f0f0f,
               __byte_perm(planes.x, planes.x >> 4, 0x7362) & 0x0f0f0f0f};
    if (bits & 2) {
      auto four = [&](uint32_t byte) {
        const uint32_t spread = ((byte & 0x33) * 0x1001 | (byte & 0xcc) * 0x40040) & 0x03030303;
        return spread << fb_plane_shift(bits, 2);
      };
      codes.x |= four(planes.y), codes.y |= four(planes.y >> 8);
    }
    if (bits & 1) {
      auto four = [&](uint32_t nibble) {
        return (nibble * 0x00204081 & 0x01010101) << fb_plane_shift(bits, 1);
      };
      codes.x |= four(planes.z & 15), codes.y |= four(planes.z >> 4);
    }
    return codes;
  }

  FB_DEVICE void look_up(const Tables& tables, uint2 codes, float (&values)[kPiece]) const {
    if (fb_level_count(&w) == 16) {
      const uint32_t low_first = w.format.codes != FB_HIGH_NIBBLE_FIRST
                                     ? codes.x
                                     : (codes.x & 0x0f0f0f0f) << 4 | (codes.x >> 4 & 0x0f0f0f0f);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = tables.levels[low_first >> 4 * i & 15];
      if (!fb_is_grid(&w)) return;
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = FB_MUL(values[i], __uint_as_float(codes.y));
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = tables.levels[(i < 4 ? codes.x : codes.y) >> 8 * (i % 4) & 255];
    }
  }

 private:
  struct Values {
    float each[kPiece];
  };

  // Planes give bytes. A grid gives nibbles, and the float that multiplies their levels.
  __device__ __noinline__ uint2 narrow_codes_at(uint64_t index) const {
#define FB_RETURN_WORD(name, ...)                           \
  if (w.format.codes == name)                               \
    return {fb_grid_word(&w, fb_grid_type_of(name), index), \
            __float_as_uint(fb_grid_scale(&w, fb_grid_type_of(name), index))};
    if (fb_is_grid(&w)) {
      FB_GRID_TYPES(FB_RETURN_WORD)
    }
#undef FB_RETURN_WORD
    return merged(planes_at(index));
  }

  __device__ __noinline__ float2 factors_at(int64_t row, int64_t col) const {
    const fb_factors factors = fb_factors_at(&w, fb_span_at(&w, row, col).block);
    return {factors.scale, w.format.mins ? factors.min : factors.zero_point};
  }

  __device__ __noinline__ Values decode_unaligned(int64_t row, int64_t end) const {
    Values values = {};
    const int64_t col = (end - 1) / kPiece * kPiece;
    fb_decode_row(&w, row, col, int(end - col), values.each);
    return values;
  }
};

// The same for flat 4-bit rows of whole words. It has no branches, so loads really are left in
// flight.
struct WordReader {
  static constexpr bool kWholeWords = true;

  struct Piece {
    uint32_t codes;
    StoredScale<true> scale;  // if not nested, only its factor is used
  };

  Levels levels;
  const uint32_t* words;
  Scales scales;
  const float* factors;
  int64_t cols;
  int word_shift;    // from a word's index to its block's
  int factor_shift;  // and from there to its factor's

  explicit WordReader(const fb_weight& w)
      : levels(w),
        words(reinterpret_cast<const uint32_t*>(w.parts[FB_CODES])),
        scales(w),
        factors(reinterpret_cast<const float*>(w.nested_blocksize ? w.parts[FB_NESTED_SCALES]
                                                                  : w.parts[FB_SCALES])),
        cols(w.cols),
        word_shift(shift_of(w.blocksize / kPiece)),
        factor_shift(w.nested_blocksize ? shift_of(w.nested_blocksize) : 0) {}

  FB_DEVICE void fill(Tables& tables) const {
    if (threadIdx.x < 16) tables.levels[threadIdx.x] = levels.at(threadIdx.x);
    if (!factor_shift) return;
    if (!threadIdx.x) tables.nested_offset = *scales.nested_offset;
    for (int code = threadIdx.x; code < FB_TABLE_LEVELS; code += blockDim.x)
      tables.nested_levels[code] = scales.nested_table[code];
  }

  FB_DEVICE Piece fetch(int64_t row, int64_t col, bool exists) const {
    const uint64_t word = uint64_t(row * cols + col) / kPiece, block = word >> word_shift;
    exists &= col < cols;
    return {exists ? words[word] : 0,
            {exists && factor_shift ? scales.codes()[block] : 0u,
             exists ? factors[block >> factor_shift] : 0}};
  }

  FB_DEVICE void decode(const Tables& tables, const Piece& piece, float (&values)[kPiece]) const {
    const float scale = factor_shift
                            ? piece.scale.decode(tables.nested_levels, tables.nested_offset)
                            : piece.scale.factor;
    // Each byte of these is a level's offset in the table.
    const uint32_t offsets[] = {piece.codes >> 2 & 0x3c3c3c3c, piece.codes << 2 & 0x3c3c3c3c};
#pragma unroll
    for (int i = 0; i < kPiece; i++)
      values[i] =
          scale * *reinterpret_cast<const float*>(reinterpret_cast<const char*>(tables.levels) +
                                                  __byte_perm(offsets[i % 2], 0, 0x4440 + i / 2));
  }
};

}  // namespace fb
