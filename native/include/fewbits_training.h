/* The ABI for training. The rules of fewbits_layers.h hold, and cffi parses this file after that
 * one. A library that lacks a call answers FB_UNSUPPORTED. A workspace is (16), and its query reads
 * no array, so it also tells whether the request is served. */
#ifndef FEWBITS_TRAINING_H
#define FEWBITS_TRAINING_H

#include "fewbits_layers.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* ---- Recurrent layers, over whole sequences. ----
 *
 * A row of the batch may hold several sequences, packed. `starts` has a byte for each of its
 * tokens, as (batch, tokens), which is 1 where all that came before is forgotten. It may be null.
 * On a GPU, channels and the elements of a head are contiguous, in rows that are (16). */

typedef struct fb_short_convolution {
  fb_convolution convolution; /* with no state */
  uintptr_t starts;
  fb_strided grad_x; /* as x. This and the next are for the backward call */
  /* float32 (batch, taps + 1, channels): each row's share, with the bias's last; may be null */
  uintptr_t grad_weight;
} fb_short_convolution;

fb_status fb_short_convolve(const fb_short_convolution* c, int32_t target, uintptr_t stream);

/* Reads the result's gradient in `out`. */
fb_status fb_short_convolve_backward(const fb_short_convolution* c, int32_t target,
                                     uintptr_t stream);

#define FB_STATE_INTERVAL 256 /* tokens */

/* The recurrence has a beta and no skip. For the backward call its step is the logarithm of the
 * decay: it has no functions, bias or rate, and its limits are infinite.
 *
 * A GPU needs sm_80, a key_size of at most 128, states in float32, and bfloat16 for q, k, v, the
 * output and their gradients. */
typedef struct fb_delta_rule {
  fb_recurrence recurrence;
  uintptr_t starts;
  /* float32 (batch, heads, intervals, key_size, value_size): the state before each interval. The
   * forward call fills it unless it is null, and the backward call reads it. Only the CPU does so:
   * a GPU makes them again in its workspace. */
  uintptr_t states;
  uintptr_t workspace;
  /* These are for the backward call, and of any fb_dtype. */
  fb_strided grad_q, grad_k; /* (batch, tokens, heads, key_size): each head's share */
  fb_strided grad_v, grad_step, grad_beta;
  fb_strided grad_first_state; /* may be null */
} fb_delta_rule;

/* For the backward call if there is a `grad_v`. */
fb_status fb_apply_delta_rule_workspace(const fb_delta_rule* rule, int32_t target, int64_t* bytes);
fb_status fb_apply_delta_rule(const fb_delta_rule* rule, int32_t target, uintptr_t stream);

/* Reads the results' gradients in `out` and `last_state`. */
fb_status fb_apply_delta_rule_backward(const fb_delta_rule* rule, int32_t target, uintptr_t stream);

/* ---- Products with one thin side, such as LoRA's. Only CUDA has them, from sm_80 on and for a
 * 16-bit `dtype`. A factor has any fb_dtype, and is rounded to `dtype` to be multiplied. ---- */

#define FB_MOST_RANK 64
#define FB_MOST_THIN 8

typedef enum fb_thin_kind {
  FB_NARROW,   /* thin = scale * (mask * wide) @ factor.T */
  FB_WIDEN,    /* wide = scale * mask * (thin @ factor), plus itself if it `adds` */
  FB_CORRELATE /* factor = scale * thin.T @ (mask * wide) */
} fb_thin_kind;

typedef struct fb_thin_product {
  int32_t cols, rank; /* the rank is a multiple of 4 */
  int32_t adds;
  float scale;
  uintptr_t wide, thin; /* (m, cols) and (m, rank) */
  uintptr_t mask;       /* of a dropout: a byte of 0 or 1 for each element of `wide`; may be null */
  fb_strided factor;    /* (groups, rank, cols) */
} fb_thin_product;

/* They run side by side. */
typedef struct fb_thin_products {
  fb_dtype dtype;
  fb_thin_kind kind;
  int32_t m, groups; /* with no groups, there are no offsets, and one factor */
  uintptr_t offsets; /* groups + 1 int32, rising from 0. Rows past the last meet zeros */
  uintptr_t workspace;
  int32_t is_packed; /* fb_pack_factors has filled the workspace */
  int32_t count;
  fb_thin_product products[FB_MOST_THIN];
} fb_thin_products;

fb_status fb_multiply_thin_workspace(const fb_thin_products* all, int32_t target, int64_t* bytes);
fb_status fb_multiply_thin(const fb_thin_products* all, int32_t target, uintptr_t stream);

/* fb_multiply, whose kernel also adds an FB_WIDEN to the result of the weight and of each sibling.
 * Their `wide` and `adds` are not read. It serves just the requests for which the query is true. */
int32_t fb_takes_adapters(const fb_plan* plan, const fb_thin_products* adapters);
fb_status fb_multiply_adapted(const fb_plan* plan, const fb_thin_products* adapters, uintptr_t x,
                              uintptr_t bias, uintptr_t offsets, uintptr_t y, uintptr_t workspace,
                              uintptr_t stream);

/* out = the decoded weight + scale * of_rows.T @ of_cols, rounded once. It takes NF4 and FP4. */
typedef struct fb_merger {
  const fb_weight* weight;
  fb_dtype dtype;
  int32_t rank;
  float scale;
  fb_strided of_rows, of_cols; /* (rank, rows) and (rank, cols) */
  uintptr_t out, workspace;
  int32_t is_packed;
} fb_merger;

fb_status fb_merge_workspace(const fb_merger* merger, int32_t target, int64_t* bytes);
fb_status fb_merge(const fb_merger* merger, int32_t target, uintptr_t stream);

/* A call of either kind begins by copying its factors to its workspace. This does so for several
 * at once, which have no groups. Of their arrays, it reads only the factors. */
typedef struct fb_packing {
  int32_t product_count, merger_count;
  fb_thin_products* const* products;
  fb_merger* const* mergers;
} fb_packing;

fb_status fb_pack_factors(const fb_packing* packing, int32_t target, uintptr_t stream);

/* ---- The rest is on GPUs alone. ---- */

/* The mixture is that of fb_combine, with the result's gradient in the tokens' rows. */
typedef struct fb_mixture_gradient {
  fb_mixture mixture;
  uintptr_t grad_rows;    /* as the sorted rows */
  uintptr_t grad_weights; /* as the weights */
} fb_mixture_gradient;

fb_status fb_combine_backward(const fb_mixture_gradient* gradient, int32_t target,
                              uintptr_t stream);

/* A row whose target is `ignored` has a loss and a gradient of 0. If its target is otherwise no
 * column, its loss is NaN. Rows may have any length. */
typedef struct fb_logits {
  fb_dtype dtype;
  int32_t rows, cols;
  int64_t ignored;
  uintptr_t logits;
  uintptr_t targets;  /* int64 (rows). This and the next need not be (16) */
  uintptr_t losses;   /* float32 (rows) */
  uintptr_t gradient; /* of the losses' sum; may be the logits, or null */
} fb_logits;

fb_status fb_cross_entropy(const fb_logits* logits, int32_t target, uintptr_t stream);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
