// The decoder of GGUF's IQ types. A step is one block of each row, whose fields common/grids.h
// places. A table in shared memory has each row of the grid as bytes.
#pragma once

#include "gpu/nvidia/narrow_decoders.cuh"

namespace fb::narrow {

#if __CUDA_ARCH__ >= 800

// kKnown is FB_ABSENT if the type is an argument.
template <fb_number kKnown>
class GridDecoder {
 public:
  FB_DEVICE GridDecoder(const GridCodes& codes, const Seat& seat)
      : c_(codes),
        form_(kKnown ? GridBlock(fb_grid_type_of(kKnown).bytes) : codes.block),
        seat_(seat),
        buffers_(seat),
        table_pitch_(codes.table_pitch) {
    for (int i = 0; i < 2; i++)
      tables_[i] = shared_address(seat.table) + (seat.lane * (4 << i) & (table_pitch_ - 1));
    pin(tables_);
  }

  // The whole thread block fills the table here, and synchronizes before it decodes.
  FB_DEVICE void prefetch(int output, int step) const {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      copy(row, block(output, row, step), prefetch_piece);
      prefetch_l2(c_.scales + block(output, row, step));
    }
    const fb_grid_type type = fb_grid_type_of(kKnown ? kKnown : c_.type);
#pragma unroll 4
    for (uint32_t row = threadIdx.x; row < 1u << (type.low.bits + type.high.bits);
         row += blockDim.x) {
      const uint32_t ranks = fb_grid_ranks(type, row);
      const uint2 bytes = {
          __byte_perm(c_.levels.x, c_.levels.y, ranks),
          __byte_perm(c_.levels.x, c_.levels.y, type.rows_in_word == 1 ? ranks >> 16 : ranks)};
#pragma unroll 1
      for (uint32_t at = 0; at < c_.table_pitch; at += sizeof bytes)
        *reinterpret_cast<uint2*>(seat_.table + row * c_.table_pitch +
                                  ((at + row * sizeof bytes) & (c_.table_pitch - 1))) = bytes;
    }
  }

  FB_DEVICE void fetch(int output, int step) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const uint32_t mine = block(output, row, step);
      copy(row, mine, buffers_.mover());
      stored_[row] = c_.scales[mine], skipped_[row] = mine * form_.words % 4;
    }
    commit_copies();
  }

  FB_DEVICE void take() {
    buffers_.take();
#pragma unroll
    for (int row = 0; row < 2; row++) {
      scales_[row] = half_to_float(stored_[row]) * (c_.gain / 8);
      starts_[row] = (seat_.lane / 4 + 8 * row) * form_.pitch + 4 * skipped_[row];
    }
  }

  template <class T, class Consume>
  FB_DEVICE void decode(Consume consume) const {
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
      Operands w;
      decode_half<T>(half, w);
      consume(half, w);
    }
  }

  FB_DEVICE void dot(const FixedUnits& step, float (&sums)[2]) {
    constexpr bool kIsShifted = kKnown == FB_IQ1_S || kKnown == FB_IQ1_M;
    constexpr int kCount = kKnown == FB_IQ2_XS || kKnown == FB_IQ2_S || kKnown == FB_IQ1_M ? 1 : 2;
    x_.load(step, seat_.lane);
    float totals[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Expanded rows[2];
      uint32_t bytes[2][8];
#pragma unroll
      for (int row = 0; row < 2; row++) {
        rows[row] = expand<kKnown>(buffers_.codes() + starts_[row], half);
#pragma unroll
        for (int i = 0; i < 8; i++)
          bytes[row][i] = kIsShifted ? rows[row].bytes[i] : with_signs(rows[row], i);
      }
#pragma unroll
      for (int cell = 2 * half; cell < 2 * half + 2; cell += kCount) {
        float dots[2];
        x_.multiply<kCount>(bytes, cell, dots);
#pragma unroll
        for (int row = 0; row < 2; row++) {
          const float centered =
              kIsShifted ? fmaf(dots[row], x_.scale, -c_.center * x_.sum<kCount>(cell)) : dots[row];
          totals[row] = fmaf(centered, rows[row].scales[cell % 2], totals[row]);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2; row++)
      sums[row] = fmaf(kIsShifted ? totals[row] : totals[row] * x_.scale, scales_[row], sums[row]);
  }

 private:
  // 32 columns of a row.
  struct Expanded {
    uint32_t bytes[8], signs[4], counts[4];  // the low bit of a count is an eighth sign
    float scales[2];
  };

  // Copies that do not overlap put the first or last four of eight at the tops of bytes 3 to 0.
  static FB_DEVICE uint32_t reversed_signs(uint32_t signs, bool last) {
    return signs * (last ? 0x08040201 : 0x80402010);
  }

  // Word i of its bytes, none of them zero, with those negated that the signs mark.
  static FB_DEVICE uint32_t with_signs(const Expanded& e, int i) {
    const uint32_t bytes = e.bytes[i], signs = e.signs[i / 2];
    const uint32_t mask =
        fb_grid_type_of(kKnown).signs.bits == 8
            ? permute_bytes(reversed_signs(signs, i % 2), 0, 0x89ab)
            : permute_bytes(i % 2 ? signs * 0x20408 + (e.counts[i / 2] << 31) : signs * 0x10204080,
                            0, 0xba98);
    if (kKnown == FB_IQ3_S) return bytes ^ (mask & 0xf0f0f0f0);  // odd multiples of 8
    return (bytes & ~mask) | ((0x01010100 - bytes) & mask);
  }

  // A block starts at any word, so a row's four lanes copy the pieces that hold it.
  template <class Move>
  FB_DEVICE void copy(int row, uint32_t index, Move move) const {
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      if (const int piece = seat_.lane % 4 + i; piece < form_.pieces)
        move((seat_.lane / 4 + 8 * row) * form_.pitch + piece * 16,
             c_.pieces + min(index * form_.words / 4 + piece, c_.last_piece));
  }

  template <class T>
  FB_DEVICE void decode_half(int half, Operands& w) const {
    const ByteLevel<T> level(c_.center);
    const uint8_t* blocks[] = {buffers_.codes() + starts_[0], buffers_.codes() + starts_[1]};
    Expanded rows[2];
    switch (c_.type) {
#define FB_EXPAND(name, ...)                                                          \
  case name:                                                                          \
    rows[0] = expand<name>(blocks[0], half), rows[1] = expand<name>(blocks[1], half); \
    break;
      FB_GRID_TYPES(FB_EXPAND)
#undef FB_EXPAND
      default:
        FB_UNREACHABLE();
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const Expanded& e = rows[row];
      const float unit = scales_[row] * ByteLevel<T>::kByteUnit;
      const uint32_t both = pack_pair<T>(e.scales[0] * unit, e.scales[1] * unit);
#pragma unroll
      for (int pair = 0; pair < 16; pair++) {
        const uint32_t signs = reversed_signs(e.signs[pair / 4], pair / 2 % 2) & 0x80808080;
        const uint32_t two = __byte_perm(e.bytes[pair / 2], signs, pair % 2 ? 0x4352 : 0x6170);
        operand(w, row, pair) =
            multiply_pairs<T>(level(two), __byte_perm(both, 0, pair < 8 ? 0x1010 : 0x3232));
      }
    }
  }

  FB_DEVICE uint32_t block(int output, int row, int step) const {
    const int at = min(output + seat_.lane / 4 + 8 * row, seat_.n - 1);
    return (seat_.expert * seat_.n + at) * c_.row_blocks + step;
  }

  // As fb_grid_item of 4 * quad + i, written so that the four share their loads.
  static FB_DEVICE uint32_t item(const uint8_t* block, fb_grid_field f, uint32_t quad, int i) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(block) + quad * f.outer / 32;
    const uint32_t bit = f.start + i * f.inner, word = words[bit / 32] >> quad * f.outer % 32;
    if (f.bits == 8 && bit % 8 == 0) return __byte_perm(word, 0, 0x4440 + bit % 32 / 8);
    return word >> bit % 32 & ((1u << f.bits) - 1);
  }

  template <class Row>
  FB_DEVICE Row look_up(uint32_t row) const {
    const uint32_t mine = sizeof(Row) == 4 ? tables_[0] : tables_[1];
    return *static_cast<const Row*>(__cvta_shared_to_generic(mine + row * table_pitch_));
  }

  template <fb_number kType>
  FB_DEVICE Expanded expand(const uint8_t* block, int half) const {
    const uint32_t unit = seat_.lane % 4, quad = 2 * unit + half;
    const fb_grid_type type = fb_grid_type_of(kType);
    // Wider loads meet in fewer banks.
    if (type.bytes % 8 == 0)
      block = static_cast<const uint8_t*>(__builtin_assume_aligned(block, 8));
    if (type.bytes % 16 == 0)
      block = static_cast<const uint8_t*>(__builtin_assume_aligned(block, 16));
    auto row_at = [&](uint32_t at, int i) {
      if (kType == FB_IQ3_S) {  // four ninth bits go to a byte each, to meet their first bytes
        const uint32_t ninths = item(block, {8, type.high.start, 8, 0}, quad, 0) >> at % 2 * 4 & 15;
        return permute_bytes(reinterpret_cast<const uint32_t*>(block)[at],
                             ninths * 0x204081 & 0x01010101, 0xcc40 + 0x11 * i);
      }
      return item(block, type.low, at, i) | item(block, type.high, at, i) << 8;
    };
    Expanded e;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      auto four = [&](int half) {
        return look_up<uint32_t>(row_at(2 * quad + i / 2, i % 2 * 2 + half));
      };
      uint2 eight =
          type.rows_in_word == 1 ? look_up<uint2>(row_at(quad, i)) : uint2{four(0), four(1)};
      uint32_t signs = item(block, type.signs, quad, i);
      e.counts[i] = type.signs.bits == 7 ? __popc(signs) : 0;
      if (!kKnown) signs |= e.counts[i] << 7 & 128;  // for `decode`
      if (type.signs.bits == 1)
        eight.x -= signs * c_.lowering, eight.y -= signs * c_.lowering, signs = 0;
      e.bytes[2 * i] = eight.x, e.bytes[2 * i + 1] = eight.y, e.signs[i] = signs;
    }
#pragma unroll
    for (int cell = 0; cell < 2; cell++) {
      fb_grid_field of_unit = type.scales;
      const bool is_shared = type.scale_shift == 5;
      if (is_shared) of_unit.outer /= 2;
      e.scales[cell] = fmaf(item(block, of_unit, unit, is_shared ? half : 2 * half + cell), 2, 1);
    }
    return e;
  }

  const GridCodes& c_;
  const GridBlock form_;
  const Seat seat_;
  UnitOfX x_;
  Buffers buffers_;
  uint32_t table_pitch_, tables_[2];  // the lane's copy, if rows have four values or eight
  uint32_t stored_[2], skipped_[2], starts_[2];
  float scales_[2];
};

template <class Use>
FB_DEVICE void with_decoder(const GridCodes& codes, const Seat& seat, Use use) {
  use(GridDecoder<FB_ABSENT>(codes, seat));
}

template <class Use>
FB_DEVICE void with_dot_decoder(const GridCodes& codes, const Seat& seat, Use use) {
#define FB_USE(name, ...) \
  if (codes.type == name) return use(GridDecoder<name>(codes, seat));
  FB_GRID_TYPES(FB_USE)
#undef FB_USE
}

#endif

}  // namespace fb::narrow
