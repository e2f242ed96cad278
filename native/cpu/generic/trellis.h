/* The kernels of trellis.h. The including file supplies its words.h.
 *
 * The states of a tile's row end within eight adjacent words. So a register of them is two
 * look-ups, whose indices and shifts are the same in every tile. */
#include "cpu/trellis.h"

enum { OCTET = 8 };

FB_SPECIALISED fb_vector levels_of_states(fb_number codebook, fb_words states) {
  fb_vector sum;
  if (codebook == FB_TRELLIS_MUL1) {
    const fb_words x = states * FB_MUL1_FACTOR;
    sum = fb_vfma(fb_vfrom_integers(fb_vsum_bytes(x)), fb_vset(FB_MUL1_STEP),
                  fb_vset(FB_MUL1_LOWEST));
  } else {
    const fb_words x =
        FB_TWO_HALVES(codebook == FB_TRELLIS_MCG ? states * FB_MCG_FACTOR
                                                 : states * FB_3INST_FACTOR + FB_3INST_ADDEND);
    sum = fb_vfrom_bits(FB_UPPER_HALF(x)) + fb_vfrom_bits(FB_UPPER_HALF(x << 16));
  }
  const fb_vector large = sum * FB_SPLITTER;
  return large + (sum - large);
}

/* The codes may lie at any address. */
FB_SPECIALISED fb_vector pick_words(const char* words, fb_words index) {
  if (FB_LANES == 1) return fb_vgather(words, index);
  return fb_vpick(fb_voctet((const void*)words), index);
}

/* `wraps` says that the row's first state starts at the ring's end. */
FB_SPECIALISED void decode_tiles(const char* tile, uint32_t words, uint32_t row, int64_t count,
                                 float* out, fb_number codebook, bool wraps) {
  const int64_t lowest = FB_LAST_BIT(FB_RING_POSITION(row, 0), words) / 32;
  const uint32_t own = (uint32_t)fb_min(lowest, words - OCTET);
  const uint32_t earlier = (uint32_t)fb_min(fb_max(lowest - 1, 0), words - OCTET);
  for (uint32_t col = 0; col < FB_TILE; col += FB_LANES) {
    const fb_words last_bit = FB_LAST_BIT(FB_RING_POSITION(row, fb_vcount_from(col)), words);
    const fb_words index = last_bit >> 5, at = index - own;
    const fb_words before_at = (index - 1 - earlier) & (OCTET - 1);
    const fb_mask is_first = fb_vbelow(index, fb_vbits(fb_vset(0)) + 1);
    const char* from = tile;
    for (int64_t done = col; done < count; done += FB_TILE, from += 4 * words) {
      fb_vector before = pick_words(from + 4 * earlier, before_at);
      if (wraps)
        before = fb_vselect(is_first, fb_vset(((const fb_stored_float*)from)[words - 1]), before);
      const fb_words word = fb_vbits(pick_words(from + 4 * own, at));
      fb_vstore(out, done, levels_of_states(codebook, FB_STATE(fb_vbits(before), word, last_bit)),
                FB_FLOAT32);
    }
  }
}

FB_SPECIALISED void decode_row(const fb_weight* w, int64_t row, int64_t col, int64_t count,
                               float* out, fb_number codebook) {
  const uint32_t words = (uint32_t)w->format.tile_words, within = (uint32_t)(row % FB_TILE);
  const int64_t tile_bytes = 4 * words;
  const char* tile = (const char*)fb_tiles_of_row(w, row) + col / FB_TILE * tile_bytes;
  /* Each row asks for its share of the tiles below. */
  const int64_t share = count / FB_TILE * tile_bytes / FB_TILE;
  for (int64_t at = 0; at < share; at += FB_CACHE_LINE)
    fb_prefetch(tile, w->cols / FB_TILE * tile_bytes + within * share + at);
  if (within % 8)
    decode_tiles(tile, words, within, count, out, codebook, false);
  else
    decode_tiles(tile, words, within, count, out, codebook, true);
}

static void decode_levels(const fb_weight* w, int64_t row, int64_t col, int64_t count, float* out) {
  if (w->format.codes == FB_TRELLIS_MUL1)
    decode_row(w, row, col, count, out, FB_TRELLIS_MUL1);
  else if (w->format.codes == FB_TRELLIS_MCG)
    decode_row(w, row, col, count, out, FB_TRELLIS_MCG);
  else
    decode_row(w, row, col, count, out, FB_TRELLIS_3INST);
}

#define FB_TEAM FB_SPECIALISED
#define FB_TEAM_LEVELS(levels, row, col, count, out) \
  decode_levels(levels, row, col, count, &(out)->value)
#define fb_team_load(array, dtype, index) fb_load(array, index, dtype)
#define fb_team_store(array, dtype, index, value) fb_store(array, index, value, dtype)
#define fb_team_sync(team) (void)(team)

typedef struct fb_team {
  int x, y, width, height;
} fb_team;

static const fb_team alone = {0, 0, 1, 1};

#include "common/hadamard_tasks.h"

static void rotate(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_hadamard_job job =
      *(const fb_hadamard_job*)argument; /* a copy, which no store aliases */
  for (int64_t task = begin; task < end; task++)
    fb_rotate_stretch(&alone, &job, task, scratch, (fb_float_word*)scratch + FB_ROTATION_STRETCH);
}

static void decode_strips(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_rotated_rows job = *(const fb_rotated_rows*)argument;
  for (int64_t task = begin; task < end; task++)
    fb_decode_strip(&alone, &job, task, FB_ROTATION_ROOM, scratch,
                    (fb_float_word*)scratch + FB_ROTATION_ROOM);
}

const fb_trellis_kernels FB_NAMED(fb_trellis) = {decode_levels, rotate, decode_strips};
