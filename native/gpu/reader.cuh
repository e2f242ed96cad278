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

  // Eight adjacent elements, still encoded.
  struct Piece {
    uint2 codes;
    union {
      float scales[2];  // of the elements before `boundary`, and of the rest
      int64_t index;  // where blocks are shorter than a piece: of the first of `boundary` elements
    };
    int boundary;
  };

  fb_format format;
  const uint8_t* codes;
  const float* table;
  Scales scales;
  int64_t cols;
  int64_t blocksize;
  int block_shift;
  int nested_shift;
  bool aligned;  // a piece is one load from one block, found without a division

  explicit Reader(const fb_weight& w)
      : format(w.format),
        codes(reinterpret_cast<const uint8_t*>(w.codes)),
        table(reinterpret_cast<const float*>(w.table)),
        scales(w),
        cols(w.cols),
        blocksize(w.blocksize),
        block_shift(shift_of(w.blocksize)),
        nested_shift(w.nested_blocksize ? shift_of(w.nested_blocksize) : 0),
        aligned(w.codes % kPiece == 0 && w.cols % kPiece == 0 && nested_shift >= 0 &&
                (w.format == FB_INT8 || block_shift >= 3)) {}

  // The block synchronizes between this and decoding.
  FB_DEVICE void fill(Tables& tables) const {
    for (int code = threadIdx.x; code < (fb_is_4bit(format) ? 16 : 256); code += blockDim.x)
      tables.levels[code] = format == FB_INT8       ? float(int8_t(code))
                            : format == FB_DYNAMIC8 ? table[code]
                                                    : level_4bit(format, code);
  }

  // `col` is a multiple of 8. Past the end of the row, or if the row does not `exist`, elements
  // decode to values that are finite if the row's own are.
  FB_DEVICE Piece fetch(int64_t row, int64_t col, bool exists) const {
    Piece piece = {};
    if (!exists || col >= cols) return piece;
    if (!aligned) return fetch_unaligned(row, col);
    const uint64_t index = row * cols + col;
    const uint64_t block = format == FB_INT8 ? row : index >> block_shift;
    if (fb_is_4bit(format))
      piece.codes.x = reinterpret_cast<const uint32_t*>(codes)[index / kPiece];
    else
      piece.codes = reinterpret_cast<const uint2*>(codes)[index / kPiece];
    piece.scales[0] = scales.at(block, block >> nested_shift);
    return piece;
  }

  FB_DEVICE void decode(const Tables& tables, const Piece& piece, float (&values)[kPiece]) const {
    if (fb_is_4bit(format)) {
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = tables.levels[piece.codes.x >> 4 * (i ^ 1) & 15];
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = tables.levels[(i < 4 ? piece.codes.x : piece.codes.y) >> 8 * (i % 4) & 255];
    }
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = FB_MUL(values[i], piece.scales[0]);
    } else if (blocksize >= kPiece) {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = FB_MUL(values[i], i < piece.boundary ? piece.scales[0] : piece.scales[1]);
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = i < piece.boundary ? FB_MUL(values[i], scale_of(block_of(piece.index + i))) : 0;
    }
    if (format == FB_INT8) {
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = FB_MUL(values[i], FB_INT8_STEP);
    }
  }

 private:
  static __device__ __noinline__ uint64_t divide(uint64_t a, uint64_t b) { return a / b; }

  FB_DEVICE uint64_t block_of(uint64_t index) const {
    return block_shift >= 0 ? index >> block_shift : divide(index, blocksize);
  }

  __device__ __noinline__ float scale_of(uint64_t block) const {
    return scales.at(
        block, nested_shift >= 0 ? block >> nested_shift : divide(block, scales.nested_blocksize));
  }

  __device__ __noinline__ Piece fetch_unaligned(int64_t row, int64_t col) const {
    const uint64_t index = row * cols + col;
    const int valid = int(fb_min(cols - col, kPiece));
    const bool nibbles = fb_is_4bit(format);
    const int skipped = nibbles ? index % 2 : 0;
    const int bytes = nibbles ? (skipped + valid + 1) / 2 : valid;
    const uint8_t* first = codes + (nibbles ? index / 2 : index);
    uint64_t bits = 0;
#pragma unroll
    for (int i = 0; i < kPiece; i++)
      if (i < bytes) bits |= uint64_t(first[i]) << 8 * i;
    // Starting on a low nibble, each byte is rebuilt from its own and the next one's high nibble.
    if (skipped) bits = (bits & 0x0f0f0f0f) << 4 | (bits >> 12 & 0x0f0f0f0f);
    Piece piece = {};
    piece.codes = {uint32_t(bits), uint32_t(bits >> 32)};
    piece.boundary = valid;
    if (blocksize < kPiece) return piece.index = index, piece;
    const uint64_t block = format == FB_INT8 ? row : block_of(index);
    piece.boundary = int(fb_min((block + 1) * blocksize - index, valid));
    piece.scales[0] = scale_of(block);
    if (piece.boundary < valid) piece.scales[1] = scale_of(block + 1);
    return piece;
  }
};

// The same for 4-bit rows of whole words. It has no branches, so loads really are left in flight.
struct WordReader {
  static constexpr bool kWholeWords = true;

  struct Piece {
    uint32_t codes;
    StoredScale<true> scale;  // if not nested, only its factor is used
  };

  fb_format format;
  const uint32_t* words;
  Scales scales;
  const float* factors;
  int64_t cols;
  int word_shift;    // from a word's index to its block's
  int factor_shift;  // and from there to its factor's

  explicit WordReader(const fb_weight& w)
      : format(w.format),
        words(reinterpret_cast<const uint32_t*>(w.codes)),
        scales(w),
        factors(reinterpret_cast<const float*>(w.nested_blocksize ? w.nested_scales : w.scales)),
        cols(w.cols),
        word_shift(shift_of(w.blocksize / kPiece)),
        factor_shift(w.nested_blocksize ? shift_of(w.nested_blocksize) : 0) {}

  FB_DEVICE void fill(Tables& tables) const {
    if (threadIdx.x < 16) tables.levels[threadIdx.x] = level_4bit(format, threadIdx.x);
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
