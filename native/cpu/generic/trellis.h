/* The fb_trellis_kernels of trellis.h. The including file supplies its words.h. */
#include "cpu/generic/trellis_states.h"

FB_SPECIALISED void decode_row(const fb_weight* w, int64_t row, int64_t col, int64_t count,
                               float* out, fb_number codebook) {
  const uint32_t words = (uint32_t)w->format.tile_words, within = (uint32_t)(row % FB_TILE);
  const int64_t tile_bytes = 4 * words;
  const char* tile = (const char*)fb_tiles_of_row(w, row) + col / FB_TILE * tile_bytes;
  /* Each row asks for its share of the tiles below. */
  const int64_t share = count / FB_TILE * tile_bytes / FB_TILE;
  for (int64_t at = 0; at < share; at += FB_CACHE_LINE)
    fb_prefetch(tile, w->cols / FB_TILE * tile_bytes + within * share + at);
  for (uint32_t first = 0; first < FB_TILE; first += FB_LANES) {
    const reader r = reader_of(words, FB_RING_POSITION(within, fb_vcount_from(first)),
                               FB_RING_POSITION(within, 0u));
    const char* from = tile;
    for (int64_t done = first; done < count; done += FB_TILE, from += tile_bytes)
      STORE(out, done, levels_of(codebook, read_windows(&r, from) & (FB_STATES - 1)));
  }
}

static void decode_levels(const fb_weight* w, int64_t row, int64_t col, int64_t count, float* out) {
  if (w->format.codes == FB_TRELLIS_MUL1)
    decode_row(w, row, col, count, out, FB_TRELLIS_MUL1);
  else if (w->format.codes == FB_TRELLIS_MCG)
    decode_row(w, row, col, count, out, FB_TRELLIS_MCG);
  else
    decode_row(w, row, col, count, out, FB_TRELLIS_3INST);
}

/* Pairs registers at distances 1, 2, 4 and so on. */
FB_SPECIALISED void butterflies(fb_vector* registers, int count) {
  FB_UNROLL
  for (int stride = 1; stride < count; stride *= 2) {
    FB_UNROLL
    for (int pair = 0; pair < count / 2; pair++) {
      const int at = pair + (pair & -stride);
      const fb_vector a = registers[at], b = registers[at + stride];
      registers[at] = a + b, registers[at + stride] = a - b;
    }
  }
}

/* The Hadamard transform of each `size` values, in place. Transposed, the lanes of a register are
 * registers too. */
static void transform(float* values, int count, int size) {
  enum { SQUARE = FB_LANES * FB_LANES };
  memset(values + count, 0, (size_t)(-count & (SQUARE - 1)) * sizeof *values);
  for (int first = 0; first < count; first += SQUARE) {
    fb_vector square[FB_LANES];
    FB_UNROLL
    for (int i = 0; i < FB_LANES; i++) square[i] = LOAD(values, first + i * FB_LANES);
    fb_vtranspose(square);
    butterflies(square, FB_LANES);
    fb_vtranspose(square);
    FB_UNROLL
    for (int i = 0; i < FB_LANES; i++) STORE(values, first + i * FB_LANES, square[i]);
  }
  for (int stride = FB_LANES; stride < size; stride *= 2)
    for (int pair = 0; pair < count / 2; pair += FB_LANES) {
      const int at = pair + (pair & -stride);
      const fb_vector a = LOAD(values, at), b = LOAD(values, at + stride);
      STORE(values, at, a + b), STORE(values, at + stride, a - b);
    }
}

/* fb_rotate_down, in whole registers. */
static void rotate_down(const fb_weight* levels, int block_rows, int64_t first, int64_t col,
                        int height, int size, float* sums, float* row) {
  const int within = (int)(first % block_rows), count = height * size;
  memset(sums, 0, (size_t)count * sizeof *sums);
  for (int j = 0; j < block_rows; j++) {
    const float units = fb_has_odd_bits(j & within) ? -FB_LEVEL_UNITS : FB_LEVEL_UNITS;
    int32_t* sum = (int32_t*)sums + (j & (height - 1)) * size;
    decode_levels(levels, first - within + j, col, size, row);
    for (int k = 0; k < size; k++) sum[k] += (int32_t)(row[k] * units);
  }
  for (int stride = size; stride < count; stride *= 2)
    for (int pair = 0; pair < count / 2; pair += FB_LANES) {
      const int at = pair + (pair & -stride);
      const fb_words a = fb_vbits(LOAD(sums, at)), b = fb_vbits(LOAD(sums, at + stride));
      STORE(sums, at, fb_vfrom_bits(a + b)), STORE(sums, at + stride, fb_vfrom_bits(a - b));
    }
  for (int at = 0; at < count; at += FB_LANES)
    STORE(sums, at, fb_vfrom_integers(fb_vbits(LOAD(sums, at))) * (1 / FB_LEVEL_UNITS));
}

/* Both have room for whole registers. */
static void scale_run(float* values, const float* scales, float factor, int count) {
  for (int i = 0; i < count; i += FB_LANES)
    STORE(values, i, LOAD(values, i) * LOAD(scales, i) * factor);
}

#define FB_TEAM FB_SPECIALISED
#define FB_TEAM_HADAMARD(team, values, spare, rows, size) \
  (transform(&(values)->value, (rows) * (size), size), values)
#define FB_TEAM_SCALED(out, dtype, first, values, scales, factor, count) \
  (scale_run((float*)(values), &(scales)->value, factor, count),         \
   FB_NAMED(fb_floats).narrow(&(values)->value, NULL, fb_at(out, first, dtype), count, dtype))
#define FB_TEAM_DOWN(team, levels, block_rows, first, col, height, size, sums, spare) \
  rotate_down(levels, block_rows, first, col, height, size, &(sums)->value, &(spare)->value)
#define fb_team_load(array, dtype, index) fb_load(array, index, dtype)
#define fb_team_store(array, dtype, index, value) fb_store(array, index, value, dtype)
#define fb_team_sync(team) (void)(team)

typedef struct fb_team {
  int x, y, width, height;
} fb_team;

static const fb_team alone = {0, 0, 1, 1};

#include "common/hadamard_tasks.h"

/* fb_rotate_stretch, in whole registers. */
static void rotate_stretch(const fb_hadamard_job* job, int64_t row, int64_t first, float* values,
                           float* spare) {
  const fb_float_kernels* floats = &FB_NAMED(fb_floats);
  const fb_rows from = job->from, to = job->to, addend = job->addend;
  const int count = (int)fb_min(FB_ROTATION_STRETCH, job->count - first);
  const int padded = (int)fb_round_up(count, job->size), given = job->inwards ? count : padded;
  const int64_t scales =
      fb_expert_of_row(job->offsets, job->groups, row) * job->expert_stride + first;
  const fb_dtype scale_dtype = job->scale_type == FB_F32   ? FB_FLOAT32
                               : job->scale_type == FB_F16 ? FB_FLOAT16
                                                           : FB_BFLOAT16;
  floats->widen(fb_at(from.address, row * from.stride + first, from.dtype), values, given,
                from.dtype);
  floats->widen(fb_at((const void*)job->scales, scales, scale_dtype), spare, count, scale_dtype);
  const float gain = job->gain;
  for (int i = 0; i < given; i++) values[i] *= gain;
  if (job->inwards) scale_run(values, spare, 1, count);
  memset(values + given, 0, (size_t)(padded - given) * sizeof *values);
  transform(values, padded, job->size);
  if (!job->inwards) scale_run(values, spare, 1, count);
  if (addend.address)
    floats->widen(fb_at(addend.address, row * addend.stride + first, addend.dtype), spare, count,
                  addend.dtype);
  floats->narrow(values, addend.address ? spare : NULL,
                 fb_at(to.address, row * to.stride + first, to.dtype),
                 job->inwards ? padded : count, to.dtype);
}

static void rotate(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_hadamard_job* job = argument;
  const int64_t stretches = fb_ceil_div(job->count, FB_ROTATION_STRETCH);
  for (int64_t task = begin; task < end; task++)
    rotate_stretch(job, task / stretches, task % stretches * FB_ROTATION_STRETCH, scratch,
                   (float*)scratch + FB_ROTATION_STRETCH);
}

static void decode_strips(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_rotated_rows job = *(const fb_rotated_rows*)argument;
  for (int64_t task = begin; task < end; task++)
    fb_decode_strip(&alone, &job, task, FB_ROTATION_ROOM, scratch,
                    (fb_float_word*)scratch + FB_ROTATION_ROOM);
}

const fb_trellis_kernels FB_NAMED(fb_trellis) = {decode_levels, rotate, decode_strips};
