// The seam between the narrow kernel and a kind of codes. For a warp's band of 16 outputs, a
// decoder has:
//
//   copy     names the pieces of one step of 256 columns, and where they go in shared memory
//   start    asks for a step's scales
//   advance  decodes those, and asks for another step's
//   decode   turns half of a step into the weights' operands of eight mma
//
// Lane 4g + t has outputs g and g + 8. In planes and grids it has all of a step's unit t, so it
// needs no other lane's scales, and x follows that order. Widths, types and rates are arguments,
// since a kernel for each would not fit the wheel. Past an edge a decoder reads other codes, which
// meet zeros in x or are never stored.
#pragma once

#include "gpu/nvidia/narrow.cuh"

namespace fb::narrow {

#if __CUDA_ARCH__ >= 800

using Operands = uint32_t[8][4];

// The place of a row's pair of columns among them.
FB_DEVICE uint32_t& operand(Operands& w, int row, int pair) {
  return w[pair / 2][pair % 2 * 2 + row];
}

struct Place {
  int expert, output, n, lane;
};

template <class T>
class ByteLevel {
 public:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  static constexpr float kByteUnit = byte_unit(kIsHalf);

  FB_DEVICE explicit ByteLevel(float center)
      : addend_(pack_pair<T>(-center / kByteUnit, -center / kByteUnit)) {}

  // Of two bytes, each in its own half of the word.
  FB_DEVICE uint32_t operator()(uint32_t bytes) const {
    return fma_pairs<T>(bytes, kIsHalf ? 0x78007800 : 0x7f007f00, addend_);
  }

 private:
  uint32_t addend_;
};

template <class T, class Codes>
class Decoder;

// Each plane's fields go to fixed bits of a byte: 0 to 3, 4 and 5, and 6, or 4 if that is free.
// The even columns of eight share a word, as do the odd ones, so one prmt makes a pair.
template <class T>
class Decoder<T, PlaneCodes> {
 public:
  FB_DEVICE Decoder(const PlaneCodes& codes, Place place, uint8_t*)
      : c_(codes),
        at_(place),
        level_(codes.center),
        first_unit_((place.expert * place.n + place.output) * codes.row_units) {}

  template <class Move>
  FB_DEVICE void copy(int step, Move move) const {
    const uint32_t first = first_unit_ + step * kStepUnits, lane = at_.lane;
    if (c_.bits & 4) {
#pragma unroll
      for (int i = 0; i < kBand; i += 4) {
        const uint32_t row = lane / 8 + i, piece = 2 * (first + row * c_.row_units) + lane % 8;
        move(row * PlaneCodes::kPitch + lane % 8 * 16, c_.fours + min(piece, 2 * c_.last_unit + 1));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint32_t unit = min(first + (lane / 4 + 8 * i) * c_.row_units + lane % 4, c_.last_unit);
      if (c_.bits & 2) move(c_.twos_at + (i * kLanes + lane) * 16, c_.twos + unit);
      if (c_.bits & 1) move(c_.ones_at + (i * kLanes + lane) * 8, c_.ones + unit);
    }
  }

  FB_DEVICE void start(int step) { loader_.start(c_.format, c_.parts, places(step)); }

  FB_DEVICE void advance(int next) {
    loader_.template advance<T>(c_.format, c_.parts, places(next), cells_);
  }

  // The halves come in order.
  FB_DEVICE void decode(const uint8_t* codes, int, int half, Operands& w) {
    const uint32_t lane = at_.lane;
    uint32_t bytes[2][8] = {};
    if (c_.bits & 4) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const uint4 four = *reinterpret_cast<const uint4*>(
            codes + (lane / 4 + 8 * row) * PlaneCodes::kPitch + lane % 4 * 32 + half * 16);
        const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 8; i++) bytes[row][i] = words[i / 2] >> i % 2 * 4 & 0x0f0f0f0f;
      }
    }
    if (c_.bits & 2) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const uint2 two = *reinterpret_cast<const uint2*>(codes + c_.twos_at +
                                                          (row * kLanes + lane) * 16 + half * 8);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const uint32_t word = i < 2 ? two.x : two.y;
          const uint32_t pairs = __byte_perm(word << 4, word, i % 2 ? 0x7362 : 0x5140);
          bytes[row][2 * i] |= pairs & 0x30303030, bytes[row][2 * i + 1] |= pairs >> 2 & 0x30303030;
        }
      }
    }
    if (c_.bits & 1) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const uint32_t word = *reinterpret_cast<const uint32_t*>(
            codes + c_.ones_at + (row * kLanes + lane) * 8 + half * 4);
#pragma unroll
        for (int i = 0; i < 8; i++)
          bytes[row][i] |=
              __byte_perm(word >> i % 2 & 0x55555555, 0, 0x4440 + i / 2) * c_.ones_factor &
              c_.ones_mask;
      }
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
#pragma unroll
      for (int pair = 0; pair < 16; pair++) {
        const uint32_t* eight = bytes[row] + pair / 4 * 2;
        const uint32_t two = permute_bytes(eight[0], eight[1], 0x8480 + 0x0101 * (pair % 4));
        operand(w, row, pair) = scaled_pair<T>(level_(two), cells_[row][pair / 8]);
      }
      cells_[row][0] = cells_[row][2], cells_[row][1] = cells_[row][3];
    }
  }

 private:
  FB_DEVICE auto places(int step) const {
    return [this, step](int row) {
      return UnitPlace(c_.format, c_.parts, at_.expert, at_.output + at_.lane / 4 + 8 * row,
                       step * kStepUnits + at_.lane % 4);
    };
  }

  const PlaneCodes& c_;
  const Place at_;
  const ByteLevel<T> level_;
  const uint32_t first_unit_;
  FactorLoader<kPlanes, 2> loader_;
  uint32_t cells_[2][kCells];
};

// A step is one block of each row. A table in shared memory has each row of the grid as bytes.
template <class T>
class Decoder<T, GridCodes> {
 public:
  // The whole thread block makes these, and synchronizes before it decodes.
  FB_DEVICE Decoder(const GridCodes& codes, Place place, uint8_t* table)
      : c_(codes), at_(place), level_(codes.center), table_(table) {
    const fb_grid_type type = fb_grid_type_of(codes.type);
#pragma unroll 4
    for (uint32_t row = threadIdx.x; row < 1u << (type.low.bits + type.high.bits);
         row += blockDim.x) {
      const uint32_t ranks = fb_grid_ranks(type, row);
      uint32_t* words = reinterpret_cast<uint32_t*>(table) + (type.rows_in_word == 1 ? 2 : 1) * row;
      words[0] = __byte_perm(codes.levels.x, codes.levels.y, ranks);
      if (type.rows_in_word == 1)
        words[1] = __byte_perm(codes.levels.x, codes.levels.y, ranks >> 16);
    }
  }

  template <class Move>
  FB_DEVICE void copy(int step, Move move) const {
    const uint32_t piece = at_.lane % 8;
    if (int(piece) >= c_.count) return;
#pragma unroll
    for (int i = 0; i < kBand; i += 4) {
      const int row = at_.lane / 8 + i;
      move(row * c_.pitch + piece * 16,
           c_.pieces + min(block(row, step) * c_.block_words / 4 + piece, c_.last_piece));
    }
  }

  FB_DEVICE void start(int step) {
#pragma unroll
    for (int row = 0; row < 2; row++)
      stored_[row] = c_.scales[block(at_.lane / 4 + 8 * row, min(step, int(c_.row_blocks) - 1))];
  }

  FB_DEVICE void advance(int next) {
#pragma unroll
    for (int row = 0; row < 2; row++)
      scales_[row] = half_to_float(stored_[row]) * (c_.gain * ByteLevel<T>::kByteUnit / 8);
    start(next);
  }

  FB_DEVICE void decode(const uint8_t* codes, int step, int half, Operands& w) const {
    const uint8_t* blocks[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = at_.lane / 4 + 8 * i;
      blocks[i] = codes + row * c_.pitch + block(row, step) * c_.block_words % 4 * 4;
    }
    Expanded rows[2];
    const uint32_t quad = at_.lane % 4 * 2 + half;
    switch (c_.type) {
#define FB_EXPAND(name, ...)                                                          \
  case name:                                                                          \
    rows[0] = expand<name>(blocks[0], quad), rows[1] = expand<name>(blocks[1], quad); \
    break;
      FB_GRID_TYPES(FB_EXPAND)
#undef FB_EXPAND
      default:
        FB_UNREACHABLE();
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const Expanded& e = rows[row];
      auto scale = [&](int cell) { return fmaf(e.scales[cell], 2 * scales_[row], scales_[row]); };
      const uint32_t both = pack_pair<T>(scale(0), scale(1));
#pragma unroll
      for (int pair = 0; pair < 16; pair++) {
        const uint32_t two = __byte_perm(e.bytes[pair / 2], 0, pair % 2 ? 0x4342 : 0x4140);
        const uint32_t signs = e.signs[pair / 4] * (0x40008000u >> pair % 4 * 2) & 0x80008000;
        operand(w, row, pair) = multiply_pairs<T>(level_(two ^ signs),
                                                  __byte_perm(both, 0, pair < 8 ? 0x1010 : 0x3232));
      }
    }
  }

 private:
  // 32 columns of a row.
  struct Expanded {
    uint32_t bytes[8], signs[4], scales[2];
  };

  FB_DEVICE uint32_t block(int row, int step) const {
    return (at_.expert * at_.n + min(at_.output + row, at_.n - 1)) * c_.row_blocks + step;
  }

  // As fb_grid_item of 4 * quad + i, written so that the four share their loads.
  static FB_DEVICE uint32_t item(const uint8_t* block, fb_grid_field f, uint32_t quad, int i) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(block) + quad * f.outer / 32;
    const uint32_t bit = f.start + i * f.inner;
    return words[bit / 32] >> quad * f.outer % 32 >> bit % 32 & ((1u << f.bits) - 1);
  }

  template <fb_number kType>
  FB_DEVICE Expanded expand(const uint8_t* block, uint32_t quad) const {
    const fb_grid_type type = fb_grid_type_of(kType);
    auto row_at = [&](uint32_t at, int i) {
      return item(block, type.low, at, i) | item(block, type.high, at, i) << 8;
    };
    Expanded e;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t* fours = reinterpret_cast<const uint32_t*>(table_);
      uint2 eight = type.rows_in_word == 1 ? reinterpret_cast<const uint2*>(table_)[row_at(quad, i)]
                                           : uint2{fours[row_at(2 * quad + i / 2, i % 2 * 2)],
                                                   fours[row_at(2 * quad + i / 2, i % 2 * 2 + 1)]};
      uint32_t signs = item(block, type.signs, quad, i);
      // Bits above the eighth do no harm.
      if (type.signs.bits == 7) signs += __popc(signs) << 7;
      if (type.signs.bits == 1)
        eight.x -= signs * c_.lowering, eight.y -= signs * c_.lowering, signs = 0;
      e.bytes[2 * i] = eight.x, e.bytes[2 * i + 1] = eight.y, e.signs[i] = signs;
    }
#pragma unroll
    for (int cell = 0; cell < 2; cell++)
      e.scales[cell] =
          fb_grid_item(block, type.scales, (32 * quad + 16 * cell) >> type.scale_shift);
    return e;
  }

  const GridCodes& c_;
  const Place at_;
  const ByteLevel<T> level_;
  const uint8_t* table_;
  uint16_t stored_[2];
  float scales_[2];
};

// A tile is one mma's operand, and a lane's eight states are adjacent in its ring. They are cut
// from one window of two words where that holds them all, and else from three.
template <>
class Decoder<Half, TrellisCodes> {
 public:
  FB_DEVICE Decoder(const TrellisCodes& codes, Place place, uint8_t*)
      : c_(codes),
        lane_(place.lane),
        first_tile_(place.expert * codes.expert_tiles + place.output / kBand * codes.row_tiles) {
    const uint32_t words = codes.tile_pieces * 4;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int last = codes.is_short ? 7 : min(i / 3 * 3 + 2, 7);
      const uint32_t word = FB_LAST_BIT(8 * lane_ + last, words) / 32;
      shifts_[i] = 32 * word + 31 - FB_LAST_BIT(8 * lane_ + i, words);
      low_[i / 3] = 4 * word, high_[i / 3] = 4 * ((word ? word : words) - 1);
    }
  }

  template <class Move>
  FB_DEVICE void copy(int step, Move move) const {
    const int pitch = c_.is_short ? TrellisCodes::kShortPitch : TrellisCodes::kLongPitch;
#pragma unroll 1
    for (uint32_t piece = lane_ % 8; piece < c_.tile_pieces; piece += 8)
#pragma unroll
      for (int i = 0; i < kTiles; i += 4) {
        const uint32_t tile = lane_ / 8 + i;
        const uint32_t from = (first_tile_ + step * kTiles + tile) * c_.tile_pieces + piece;
        move(tile * pitch + piece * 16, c_.pieces + min(from, c_.last_piece));
      }
  }

  FB_DEVICE void start(int) {}
  FB_DEVICE void advance(int) {}

  FB_DEVICE void decode(const uint8_t* codes, int, int half, Operands& w) const {
    if (c_.is_short)
      decode_as<true, true>(codes, half, w);
    else if (c_.codebook == FB_TRELLIS_MUL1)
      decode_as<false, true>(codes, half, w);
    else
      decode_as<false, false>(codes, half, w);
  }

 private:
  static constexpr int kTiles = kStep / FB_TILE;

  template <bool kShort, bool kMul1>
  FB_DEVICE void decode_as(const uint8_t* codes, int half, Operands& w) const {
    constexpr int kPitch = kShort ? TrellisCodes::kShortPitch : TrellisCodes::kLongPitch;
    const bool is_mcg = c_.codebook == FB_TRELLIS_MCG;
    const uint32_t factor = kMul1 ? FB_MUL1_FACTOR : is_mcg ? FB_MCG_FACTOR : FB_3INST_FACTOR;
    const uint32_t addend = kMul1 || is_mcg ? 0 : FB_3INST_ADDEND;
#pragma unroll
    for (int tile = 0; tile < kTiles / 2; tile++) {
      const uint8_t* ring = codes + (half * kTiles / 2 + tile) * kPitch;
      auto word = [&](uint32_t at) { return *reinterpret_cast<const uint32_t*>(ring + at); };
      auto hashed = [&](int i) {
        const int window = kShort ? 0 : i / 3;
        const uint64_t bits = uint64_t(word(high_[window])) << 32 | word(low_[window]);
        const uint32_t x = (uint32_t(bits >> shifts_[i]) & 0xffff) * factor + addend;
        constexpr uint32_t k1024 = 0x6400;
        return kMul1 ? __dp4a(x, 0x01010101u, k1024) : FB_TWO_HALVES(x);
      };
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        constexpr uint32_t kMul1Step = 0x1eee1eee, kMul1Lowest = 0xc931c931, kOnes = 0x3c003c00;
        const uint32_t a = hashed(2 * pair), b = hashed(2 * pair + 1);
        operand(w, pair / 2, 2 * tile + pair % 2) =
            fma_pairs<Half>(__byte_perm(a, b, kLowHalves), kMul1 ? kMul1Step : kOnes,
                            kMul1 ? kMul1Lowest : __byte_perm(a, b, kHighHalves));
      }
    }
  }

  const TrellisCodes& c_;
  const uint32_t lane_, first_tile_;
  uint32_t shifts_[8], low_[3], high_[3];
};

#endif

}  // namespace fb::narrow
