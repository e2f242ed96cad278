/* The kernel of planes.h for one row of x and a grid as it is stored. Each row of the grid is
 * loaded from a table straight into 16-bit lanes, which take their signs and meet x in 16-bit fixed
 * point.
 *
 * A step is one block. Register i has its word i, of 8 columns, and in the upper half word 16 + i.
 * So the registers that share a scale are adjacent, and no levels move between halves. */
#include "cpu/avx2/words.h"
#include "cpu/planes.h"

#include "cpu/generic/grid_fields.h"

typedef uint16_t shorts __attribute__((vector_size(32)));

enum {
  REGISTERS = FB_GRID_WORDS / 2,
  GROUP = 32, /* columns of x that share a scale */
  LAG = 2,    /* blocks */
  AHEAD = 4096
};

/* Scales lie as `spread_scales` has them. IQ1 has no signs, and its table holds the bytes of
 * fb_planes_format. What those lack of their levels meets the sums of x under each scale, as
 * [register of scales][IQ1_M's first word or second][without the flag, or with]. */
typedef struct x_step {
  __m256i levels[REGISTERS];
  fb_vector scales[2];
  fb_vector offsets[2][2][2];
} x_step;

FB_SPECIALISED bool is_shifted(fb_grid_type type) { return type.signs.bits == 1; }
FB_SPECIALISED int row_bytes(fb_grid_type type) {
  return is_shifted(type) || type.rows_in_word == 2 ? 8 : 16;
}

static void tabulate(const fb_planes_format* f, char* table) {
  const fb_grid_type type = fb_grid_type_of(f->grid);
  const __m128i bytes = _mm_loadu_si128((const void*)f->bytes);
  const __m128i levels =
      is_shifted(type) ? bytes : _mm_sub_epi8(bytes, _mm_set1_epi8((char)(-f->lowest / f->step)));
  for (uint32_t row = 0; row < 1u << (type.low.bits + type.high.bits); row++) {
    const __m128i ranks = _mm_cvtsi32_si128((int)fb_grid_ranks(type, row));
    const __m128i found = _mm_shuffle_epi8(
        levels, _mm_unpacklo_epi8(ranks, _mm_srli_epi16(ranks, 4)) & _mm_set1_epi8(15));
    _mm_storeu_si128((void*)(table + row * row_bytes(type)),
                     is_shifted(type) ? found : _mm_cvtepi8_epi16(found));
  }
}

FB_SPECIALISED bool pack_step(const fb_planes_format* f, const void* x, x_step* out,
                              fb_dtype dtype) {
  const fb_grid_type type = fb_grid_type_of(f->grid);
  const bool has_halves = type.scale_shift == FB_SHIFT_16;
  const float lowest[] = {f->lowest, f->lowest + f->step * (float)(f->bytes[8] - f->bytes[0])};
  for (int group = 0; group < FB_GRID_BLOCK / GROUP; group++) {
    fb_vector values[GROUP / FB_LANES], top = fb_vset(0);
    float sums[GROUP / FB_LANES];
    FB_UNROLL
    for (int i = 0; i < GROUP / FB_LANES; i++) {
      values[i] = fb_vload(x, group * GROUP + i * FB_LANES, dtype);
      top = fb_vmax_magnitude(top, values[i]);
    }
    const float largest = fb_vlargest(top), scale = largest / INT16_MAX;
    if (!fb_lane_fits(largest)) return false;
    FB_UNROLL
    for (int i = 0; i < GROUP / FB_LANES; i++) {
      const __m256i n = _mm256_cvtps_epi32(values[i] * (largest != 0 ? INT16_MAX / largest : 0));
      __m128i* halves = (__m128i*)&out->levels[group % 4 * 4 + i];
      halves[group / 4] =
          _mm_packs_epi32(_mm256_castsi256_si128(n), _mm256_extracti128_si256(n, 1));
      sums[i] = is_shifted(type) ? fb_vsum(_mm256_cvtepi32_ps(n)) * scale : 0;
    }
    for (int i = 0; i < GROUP / FB_LANES; i++) {
      const int at = (group % 4 * 4 + i) >> (has_halves ? 1 : 2), lane = group / 4 * 4 + at % 4;
      const float sum = has_halves ? sums[i] : sums[0] + sums[1] + sums[2] + sums[3];
      out->scales[at / 4][lane] = scale * f->step;
      for (int flag = 0; is_shifted(type) && flag < 2; flag++)
        out->offsets[at / 4][i % 2][flag][lane] = sum * lowest[flag];
    }
  }
  return true;
}

FB_SPECIALISED bool pack_as(const fb_planes_format* f, const void* x, int64_t cols, x_step* out,
                            fb_dtype dtype) {
  for (int64_t col = 0; col < cols; col += FB_GRID_BLOCK, out++)
    if (!pack_step(f, fb_at(x, col, dtype), out, dtype)) return false;
  return true;
}

static bool pack(const fb_planes_format* format, const void* x, int64_t cols, int m, char* packed,
                 fb_dtype dtype) {
  (void)m;
  return FB_WITH_DTYPE(dtype, pack_as, format, x, cols, (x_step*)packed);
}

FB_SPECIALISED __m256i twice(const void* bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes));
}

/* Of 16 bytes each. Blending takes any port, and inserting only one. */
FB_SPECIALISED __m256i joined(const void* low, const void* high) {
  return _mm256_blend_epi32(twice(low), twice(high), 0xf0);
}

/* Eight items of a field from `first` on, and eight from `second`, each at the top of its lane and
 * above other bits. All but the loads, one shuffle and one multiplication folds away. */
FB_SPECIALISED shorts raised_items(const uint8_t* block, fb_grid_type type, fb_grid_field field,
                                   uint16_t first, uint16_t second) {
  const shorts within = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
  const shorts half = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
  const shorts items = within + first + half * (uint16_t)(second - first);
  const shorts bits =
      (uint16_t)field.start + items / 4 * (uint16_t)field.outer + items % 4 * (uint16_t)field.inner;
  const uint16_t low = (uint16_t)fb_min(bits[0] / 8, type.bytes - 16);
  const bool is_near = bits[15] + field.bits <= 8u * (low + 16);
  const uint16_t high = is_near ? low : (uint16_t)fb_min(bits[8] / 8, type.bytes - 16);
  const __m256i bytes = is_near ? twice(block + low) : joined(block + low, block + high);
  /* The upper byte is the one in which an item ends. */
  const shorts last = bits + (uint16_t)(field.bits - 1),
               end = last / 8 - low - half * (uint16_t)(high - low);
  const shorts found = (shorts)_mm256_shuffle_epi8(bytes, (__m256i)(end << 8 | ((end - 1) & 15)));
  return found * (((shorts){0} + 128) >> last % 8);
}

/* Where the rows of a block are in the table, in eights of bytes. */
FB_SPECIALISED void number_rows(const uint8_t* block, shorts* out, fb_grid_type type) {
  FB_UNROLL
  for (uint16_t first = 0; first < FB_GRID_WORDS * type.rows_in_word; first += 16) {
    shorts rows;
    if (type.low.outer == 32)
      rows = (shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void*)(block + first)));
    else
      rows = raised_items(block, type, type.low, first, first + 8) >> (16 - type.low.bits);
    if (type.high.bits)
      rows |= raised_items(block, type, type.high, first, first + 8) >> (16 - type.high.bits) << 8;
    *out++ = row_bytes(type) == 8 ? rows : rows + rows;
  }
}

/* For each register, the signs of both its words, twice: so that one shift takes those of an even
 * and an odd column to the tops of their lanes. A low bit keeps each lane from being zero. */
FB_SPECIALISED void spread_signs(const uint8_t* block, shorts out[2], fb_grid_type type) {
  const int unused = 16 - (int)type.signs.bits;
  shorts both = raised_items(block, type, type.signs, 0, 8) >> unused |
                raised_items(block, type, type.signs, REGISTERS, REGISTERS + 8) >> unused << 8;
  if (type.signs.bits == 7) {
    static const uint8_t eighths[16] = {0,   128, 128, 0,   128, 0,   0,   128,
                                        128, 0,   0,   128, 0,   128, 128, 0};
    both |= (shorts)_mm256_shuffle_epi8(twice(eighths), (__m256i)((both ^ both >> 4) & 0x0f0f));
  }
  const __m256i even = (__m256i)((both + both) | 1), odd = (__m256i)(both | 1);
  out[0] = (shorts)_mm256_unpacklo_epi16(even, odd),
  out[1] = (shorts)_mm256_unpackhi_epi16(even, odd);
}

/* A register has four scales of each half of the block. */
FB_SPECIALISED void spread_scales(const uint8_t* block, fb_vector factor, fb_vector* out,
                                  fb_grid_type type) {
  const uint32_t in_half = FB_GRID_BLOCK / 2 >> type.scale_shift;
  FB_UNROLL
  for (uint32_t first = 0; first < in_half; first += 4) {
    const fb_words lane = fb_vcount_from(0), items = first + lane % 4 + lane / 4 * in_half;
    const fb_words n = field_at(block, type, type.scales, items, first, first + in_half + 3);
    out[first / 4] = fb_vfma(fb_vfrom_integers(n), factor + factor, factor);
  }
}

/* What a first pass makes of a block. */
typedef struct unpacked {
  shorts rows[2 * FB_GRID_WORDS / 16], signs[2];
  fb_vector scales[2];
} unpacked;

FB_SPECIALISED __m256i everywhere(const char* table, uint16_t row) {
  return _mm256_broadcastq_epi64(_mm_loadl_epi64((const void*)(table + 8 * (size_t)row)));
}

/* Register i. Its rows are volatile, or compilers extract each from a register, which is slower. */
FB_SPECIALISED __m256i levels_at(const char* table, const unpacked* block, int i,
                                 fb_grid_type type) {
  const volatile uint16_t* rows = (const uint16_t*)block->rows;
  __m256i sizes;
  if (type.rows_in_word == 2) {
    const volatile uint16_t *low = rows + 2 * i, *high = low + 2 * REGISTERS;
    sizes = _mm256_blend_epi32(
        _mm256_blend_epi32(everywhere(table, low[0]), everywhere(table, low[1]), 0xcc),
        _mm256_blend_epi32(everywhere(table, high[0]), everywhere(table, high[1]), 0xcc), 0xf0);
  } else if (is_shifted(type)) {
    const __m256i bytes = _mm256_blend_epi32(everywhere(table, rows[i]),
                                             everywhere(table, rows[REGISTERS + i]), 0xf0);
    return _mm256_unpacklo_epi8(bytes, _mm256_setzero_si256());
  } else {
    sizes = joined(table + 8 * (size_t)rows[i], table + 8 * (size_t)rows[REGISTERS + i]);
  }
  const fb_words shifts = {14, 12, 10, 8, 6, 4, 2, 0};
  const fb_words signs =
      (fb_words)_mm256_broadcast_ss((const float*)&block->signs[i / 4 % 2] + i / 8 * 4 + i % 4);
  return _mm256_sign_epi16(sizes, (__m256i)(signs << shifts));
}

/* What IQ1's bytes lack, by its flags. */
FB_SPECIALISED fb_vector offsets_of(const uint8_t* block, const fb_vector* scales, const x_step* x,
                                    fb_grid_type type) {
  if (type.scale_shift == FB_SHIFT_32) {
    const __m256i flags =
        _mm256_cvtepi16_epi32(_mm_loadu_si128((const void*)(block + type.signs.start / 16 * 2)));
    return _mm256_blendv_ps(x->offsets[0][0][0], x->offsets[0][0][1], (__m256)flags) * scales[0];
  }
  fb_vector sum = fb_vset(0);
  FB_UNROLL
  for (uint16_t half = 0; half < 2; half++) {
    const fb_words flags =
        (fb_words)raised_items(block, type, type.signs, 8 * half, REGISTERS + 8 * half);
    const fb_vector(*words)[2] = x->offsets[half];
    sum = fb_vfma(_mm256_blendv_ps(words[0][0], words[0][1], (__m256)(flags << 16)) +
                      _mm256_blendv_ps(words[1][0], words[1][1], (__m256)flags),
                  scales[half], sum);
  }
  return sum;
}

FB_SPECIALISED fb_vector spread(fb_vector four, int i) {
  return i == 0   ? _mm256_shuffle_ps(four, four, 0x00)
         : i == 1 ? _mm256_shuffle_ps(four, four, 0x55)
         : i == 2 ? _mm256_shuffle_ps(four, four, 0xaa)
                  : _mm256_shuffle_ps(four, four, 0xff);
}

FB_SPECIALISED fb_vector block_sum(const char* table, const uint8_t* block, const unpacked* u,
                                   const x_step* x, fb_grid_type type) {
  const int each = 1 << type.scale_shift >> 3; /* registers under a scale */
  const int count = REGISTERS / each;
  fb_vector two[2] = {fb_vset(0), fb_vset(0)};
  if (is_shifted(type)) two[0] = offsets_of(block, u->scales, x, type);
  FB_UNROLL
  for (int scale = 0; scale < count; scale++) {
    __m256i sum = _mm256_setzero_si256();
    FB_UNROLL
    for (int i = scale * each; i < (scale + 1) * each; i++)
      sum = _mm256_add_epi32(sum, _mm256_madd_epi16(levels_at(table, u, i, type), x->levels[i]));
    const fb_vector four = u->scales[scale / 4] * x->scales[scale / 4];
    two[scale % 2] = fb_vfma(_mm256_cvtepi32_ps(sum), spread(four, scale % 4), two[scale % 2]);
  }
  return two[0] + two[1];
}

/* Blocks are unpacked early, so that no load waits for the store before it. */
FB_SPECIALISED void multiply_as(const fb_planes_tile* t, fb_grid_type type) {
  const uint8_t* blocks = t->w[0].planes[0];
  const float* factors = t->w[0].scales.factors;
  const char* table = t->format->table;
  const x_step* x = (const x_step*)t->x;
  fb_vector sum = fb_vset(0);
  unpacked ring[2 * LAG];
  const size_t each = (size_t)t->cols / FB_GRID_BLOCK, count = each * (size_t)t->rows;
  float* out = t->sums;
  for (size_t at = 0, place = 0; at < count + LAG; at++) {
    if (at < count) {
      const uint8_t* block = blocks + at * (size_t)type.bytes;
      unpacked* u = &ring[at % (2 * LAG)];
      for (int i = 0; i < type.bytes; i += FB_CACHE_LINE) fb_prefetch(block, AHEAD + i);
      number_rows(block, u->rows, type);
      if (!is_shifted(type)) spread_signs(block, u->signs, type);
      spread_scales(block, fb_vset(factors[at]), u->scales, type);
    }
    if (at < LAG) continue;
    const size_t now = at - LAG;
    sum += block_sum(table, blocks + now * (size_t)type.bytes, &ring[now % (2 * LAG)], x + place,
                     type);
    if (++place < each) continue;
    *out++ = fb_vsum(sum), sum = fb_vset(0), place = 0;
  }
}

static void multiply(const fb_planes_tile* tile) {
#define MULTIPLY_IF(name, ...) \
  if (tile->format->grid == name) multiply_as(tile, fb_grid_type_of(name));
  FB_GRID_TYPES(MULTIPLY_IF)
}

const fb_planes_kernels fb_planes_grids_avx2 = {FB_GRID_BLOCK, sizeof(x_step), 1,       10, 4,
                                                pack,          multiply,       tabulate};
