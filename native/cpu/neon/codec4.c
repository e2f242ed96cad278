/* Sixteen thresholds or levels fill four registers, which one table instruction can index. */
#include "cpu/codec4.h"

#include "cpu/neon/words.h"

typedef struct encoder {
  uint8x16x4_t thresholds;
  uint8x16_t code_of_rank;
} encoder;

FB_SPECIALISED encoder make_encoder(const fb_code_book* book) {
  encoder e = {.code_of_rank = vld1q_u8(book->code_of_rank)};
  FB_UNROLL
  for (int i = 0; i < 4; i++)
    e.thresholds.val[i] = vreinterpretq_u8_f32(vld1q_f32(book->thresholds + i * FB_LANES));
  return e;
}

/* Four times the rank of each lane, in each of its bytes. */
FB_SPECIALISED uint8x16_t find_ranks(const encoder* e, fb_vector u) {
  uint8x16_t offset = vdupq_n_u8(0);
  FB_UNROLL
  for (uint32_t step = FB_LEVELS_4BIT / 2; step; step /= 2) {
    const uint8x16_t probe =
        vreinterpretq_u8_u32(vdupq_n_u32(0x03020100 + 0x04040404 * (step - 1)));
    const fb_vector threshold =
        vreinterpretq_f32_u8(vqtbl4q_u8(e->thresholds, vaddq_u8(offset, probe)));
    const uint8x16_t stays = vreinterpretq_u8_u32(vcleq_f32(u, threshold));
    offset = vaddq_u8(offset, vbicq_u8(vdupq_n_u8((uint8_t)(4 * step)), stays));
  }
  return offset;
}

FB_SPECIALISED void encode_unit(const encoder* e, const void* values, fb_vector inverse,
                                uint8_t* codes, fb_dtype dtype) {
  uint8x16_t halves[2];
  FB_UNROLL
  for (int half = 0; half < 2; half++) {
    uint8x16_t r[4];
    FB_UNROLL
    for (int i = 0; i < 4; i++)
      r[i] = find_ranks(e, fb_vmul(fb_vload(values, (4 * half + i) * FB_LANES, dtype), inverse));
    const uint8x16_t ranks = vuzp1q_u8(vuzp1q_u8(r[0], r[1]), vuzp1q_u8(r[2], r[3]));
    halves[half] = vqtbl1q_u8(e->code_of_rank, vshrq_n_u8(ranks, 2));
  }
  vst1q_u8(codes, vsliq_n_u8(vuzp2q_u8(halves[0], halves[1]), vuzp1q_u8(halves[0], halves[1]), 4));
}

/* Byte planes of the block's sixteen values: four for float32, otherwise two. */
typedef uint8x16x4_t decoder;

FB_SPECIALISED decoder make_decoder(const float* levels, float scale, fb_dtype dtype) {
  fb_vector v[4];
  FB_UNROLL
  for (int i = 0; i < 4; i++) v[i] = vmulq_n_f32(vld1q_f32(levels + i * FB_LANES), scale);
  uint16x8_t words[2][2];
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const uint16x8_t a = vreinterpretq_u16_f32(v[2 * i]), b = vreinterpretq_u16_f32(v[2 * i + 1]);
    words[0][i] = dtype == FB_FLOAT32
                      ? vuzp1q_u16(a, b)
                      : vcombine_u16(fb_vnarrow(v[2 * i], dtype), fb_vnarrow(v[2 * i + 1], dtype));
    words[1][i] = vuzp2q_u16(a, b);
  }
  decoder planes;
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const uint8x16_t a = vreinterpretq_u8_u16(words[i][0]), b = vreinterpretq_u8_u16(words[i][1]);
    planes.val[2 * i] = vuzp1q_u8(a, b);
    planes.val[2 * i + 1] = vuzp2q_u8(a, b);
  }
  return planes;
}

FB_SPECIALISED void decode_unit(const decoder* planes, const uint8_t* codes, void* out,
                                fb_dtype dtype) {
  const uint8x16_t bytes = vld1q_u8(codes);
  const uint8x16x2_t index = vzipq_u8(vshrq_n_u8(bytes, 4), vandq_u8(bytes, vdupq_n_u8(15)));
  FB_UNROLL
  for (int half = 0; half < 2; half++) {
    uint8x16x4_t found;
    FB_UNROLL
    for (int i = 0; i < 4; i++) found.val[i] = vqtbl1q_u8(planes->val[i], index.val[half]);
    uint8_t* to = fb_at(out, half * FB_UNIT / 2, dtype);
    if (dtype == FB_FLOAT32)
      vst4q_u8(to, found);
    else
      vst2q_u8(to, ((uint8x16x2_t){{found.val[0], found.val[1]}}));
  }
}

#include "cpu/generic/codec4.h"
