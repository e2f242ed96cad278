/* The ABI for all of a transformer's layer but its quantized products. The rules of fewbits.h hold,
 * and cffi parses this file after that one.
 *
 * Arithmetic is in float32, and sizes are positive. An array that is given by its address alone is
 * (16) and of `dtype`, unless its comment says otherwise. For those, a GPU answers FB_UNSUPPORTED
 * unless rows are multiples of 8 elements. XPU answers so to every call. */
#ifndef FEWBITS_LAYERS_H
#define FEWBITS_LAYERS_H

#include "fewbits.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

#define FB_AXES 4

/* An fb_dtype, or one of these, which are read as floats and never written. */
#define FB_INT32 3
#define FB_INT64 4
#define FB_BYTE 5

/* An array in any layout, aligned to its element. Strides are in elements and may be 0. With fewer
 * axes than FB_AXES, it uses the last. */
typedef struct fb_strided {
  uintptr_t address;
  int32_t element;
  int32_t strides[FB_AXES];
} fb_strided;

typedef enum fb_function {
  FB_IDENTITY,
  FB_SIGMOID,
  FB_SILU,
  FB_GELU_TANH,
  FB_GELU,
  FB_SOFTPLUS,
  FB_TANH,
  FB_EXP,
  FB_LOG,
  FB_SQRT,
  FB_RSQRT,
  FB_SIN,
  FB_COS,
  FB_ABS,
  FB_FUNCTIONS
} fb_function;

/* ---- The interpreter: any run of elementwise operations and row reductions, in one launch. ----
 *
 * A program runs once for each element of its shape, whose last axis is a row. It has an
 * accumulator `a` and a few slots. An instruction's operand is b = function(its place + constant).
 */

typedef enum fb_opcode {
  FB_OP_LOAD, /* a = b */
  FB_OP_ADD,
  FB_OP_SUB,
  FB_OP_SUB_FROM, /* a = b - a */
  FB_OP_MUL,
  FB_OP_DIV,
  FB_OP_DIV_INTO, /* a = b / a */
  FB_OP_MAX,      /* these two keep a NaN */
  FB_OP_MIN,
  FB_OP_STORE,  /* its place = a. Along a stride of 0, `a` must not vary */
  FB_OP_GATHER, /* a = the array, moved on by `a` rows of a table; NaN if it has no such row */
  FB_OP_SUM,    /* a = constant * the row's sum. This and the rest take whole rows */
  FB_OP_AMAX,   /* a = the row's largest */
  FB_OP_CENTER, /* a -= the row's mean */
  FB_OP_NORM,   /* a /= sqrt(the row's mean square + constant) */
  FB_OP_TURN,   /* each pair (x, y) of an even row becomes (-y, x), as RoPE has it */
  FB_OPCODES
} fb_opcode;

typedef enum fb_place { FB_ZERO, FB_ARRAY, FB_SLOT, FB_ACCUMULATOR } fb_place;

typedef struct fb_instruction {
  uint8_t opcode, place, function;
  uint8_t rounding; /* the fb_dtype to which `a` is rounded afterwards */
  float constant;
  int32_t index;        /* the slot; or the table's rows, where -1 names the last */
  int32_t table_stride; /* from one of those rows to the next */
  fb_strided array;
} fb_instruction;

#define FB_MOST_PROGRAMS 12
#define FB_MOST_INSTRUCTIONS 64
#define FB_MOST_SLOTS 8
#define FB_MOST_ROW 8192 /* elements, in a program that takes whole rows */

typedef struct fb_program {
  int32_t shape[FB_AXES];
  int32_t count; /* of its instructions, which follow those of the program before */
} fb_program;

/* They run side by side, so none may touch what another writes. A program may store where it has
 * loaded from with the same strides, and loads nothing that it has stored. */
typedef struct fb_programs {
  int32_t count;
  fb_program programs[FB_MOST_PROGRAMS];
  fb_instruction instructions[FB_MOST_INSTRUCTIONS];
} fb_programs;

fb_status fb_interpret(const fb_programs* programs, int32_t target, uintptr_t stream);

/* fb_interpret, and then fb_multiply of an x that the programs store. A product of one row, or one
 * that rounds x, may run them in its prologue. So they touch no y, and unless `keeps_x`, x may be
 * left unwritten. */
fb_status fb_multiply_result(const fb_plan* plan, const fb_programs* programs, int32_t keeps_x,
                             uintptr_t x, uintptr_t bias, uintptr_t offsets, uintptr_t y,
                             uintptr_t workspace, uintptr_t stream);

/* ---- Attention, for one new token in each sequence. ---- */

/* One layer's KV cache. This struct lies on the target too, so a captured launch serves any. */
typedef struct fb_kv_cache {
  int64_t keys, values; /* addresses of (batch, kv_heads, capacity, head_size or value_size) */
  int64_t capacity;
  int64_t length;      /* positions in use, below `capacity`. The caller advances it */
  int64_t mask;        /* the address of a byte for each position, 0 to ignore it; may be null */
  int64_t mask_stride; /* from one sequence's bytes to the next's */
} fb_kv_cache;

/* One layer of a paged KV cache, whose sequences differ in length. It lies on the target too. */
typedef struct fb_kv_pages {
  int64_t keys, values; /* addresses of (rows, kv_heads, head_size or value_size) */
  int64_t rows;         /* of an int64 for each position of each sequence: its row */
  int64_t starts;       /* of int32 (batch + 1): where each sequence starts among those */
  int64_t new_rows;     /* of int64 (batch), which stand for the last of each sequence's `rows` */
} fb_kv_pages;

#define FB_MOST_HEAD_SIZE 512
#define FB_MOST_PREPARED_SIZE 256

/* The new token's q, k or v. */
typedef struct fb_heads {
  uintptr_t address;
  int32_t batch_stride, head_stride;
  int32_t normalizes; /* by an RMSNorm of each head, times weight + weight_offset */
  float eps, weight_offset;
  uintptr_t weight; /* may be null, for zeros */
} fb_heads;

/* Normalises q, k and v, applies RoPE to q and k, stores k and v at position `length`, and attends
 * to every position up to that one. The mask never hides the new position. Norms and RoPE need
 * values of the keys' size, which is a multiple of 16 up to FB_MOST_PREPARED_SIZE.
 *
 * A GPU reads the fb_kv_cache, the mask and the old positions while earlier kernels may still run.
 * So between a write to those and this call, the stream must have work that is not fewbits'. */
typedef struct fb_attention {
  fb_dtype dtype, sink_dtype;
  int32_t batch, heads, kv_heads, head_size, value_size;
  /* Latent attention: a query meets a key and its value, joined, and the keys are averaged. */
  int32_t latent;
  int32_t exact;  /* the softmax's weights stay in float32, which rules out tensor cores */
  int64_t window; /* the most positions attended to, the new one included; 0 for all */
  float scale;
  float softcap; /* scores become softcap * tanh(score / softcap); 0 for none */
  fb_heads q, k, v;
  int32_t rotary; /* the first elements of a head, a multiple of 16: i pairs with i + rotary / 2 */
  int32_t angle_stride, upper_angles; /* to the next sequence's angles, and to the upper half's */
  uintptr_t cos, sin;
  uintptr_t sinks;     /* a score for each head, whose value is zero; not (16), and may be null */
  uintptr_t cache;     /* an fb_kv_cache */
  uintptr_t out;       /* (batch, heads, the size of what is averaged) */
  uintptr_t workspace; /* zeroed before the first call, and kept for later ones of these sizes */
  /* The batch's rows are the next tokens of one sequence, at `length` and on, and each attends to
   * those before it. This rules out pages and a bias. */
  int32_t consecutive;
  /* A position of a head is int8 codes, and then a float32 scale: its largest magnitude / 127. */
  int32_t quantized;
  int32_t paged;   /* `cache` is an fb_kv_pages */
  fb_strided bias; /* (batch, heads, positions), added to the capped scores; may be null */
} fb_attention;

/* It reads no array, so it also tells whether these sizes and options are supported. */
fb_status fb_attend_workspace(const fb_attention* attention, int32_t target, int64_t* bytes);
fb_status fb_attend(const fb_attention* attention, int32_t target, uintptr_t stream);

/* ---- Recurrent layers, for any number of tokens. ---- */

#define FB_MOST_TAPS 4

/* A causal depthwise convolution, and then SiLU or nothing. All arrays have one fb_dtype. */
typedef struct fb_convolution {
  int32_t batch, tokens, channels, taps;
  int32_t kept; /* inputs in the state: 0, or for one token, taps - 1 to FB_MOST_TAPS */
  fb_function function;
  fb_strided x, out;   /* (batch, channels, tokens) */
  fb_strided weight;   /* (channels, taps) */
  fb_strided bias;     /* (channels); may be null */
  fb_strided state;    /* (batch, channels, kept): the inputs before x, which then joins them */
  int32_t consecutive; /* with a state: each row but the first starts from the row before's */
} fb_convolution;

fb_status fb_convolve(const fb_convolution* convolution, int32_t target, uintptr_t stream);

#define FB_MOST_KEY_SIZE 256
#define FB_MOST_SELECTIVE_KEYS 128

/* The gated delta rule, or Mamba's. Each head has a state S of (key_size, value_size), and for
 * each token:
 *   dt = clamp(step_function(step + step_bias), least_step, most_step)
 *   S *= exp(dt * rate)
 *   S += k (beta (v - S^T k))^T with a beta, else k (dt v)^T
 *   out = q_scale S^T q + skip v
 * Consecutive heads share a key head. On a GPU, rows of q and k are contiguous and (16). */
typedef struct fb_recurrence {
  int32_t batch, tokens, heads, key_heads, key_size, value_size;
  int32_t normalizes;  /* q and k are first divided by sqrt(their sum of squares + 1e-6) */
  int32_t rate_is_log; /* the rate is -exp of what is given */
  fb_function step_function, beta_function;
  float least_step, most_step, q_scale;
  fb_strided q, k;                  /* (batch, tokens, key_heads, key_size), of v's fb_dtype */
  fb_strided v, out;                /* (batch, tokens, heads, value_size), of one fb_dtype */
  fb_strided step, beta;            /* (batch, tokens, heads); beta may be null */
  fb_strided step_bias, rate, skip; /* (heads); null stands for 0, 1 and 0 */
  fb_strided first_state; /* (batch, heads, key_size, value_size); may be null, for zeros */
  fb_strided last_state;  /* may be the first */
  /* For one token, and one state in place: each row but the first starts from the row before's. */
  int32_t consecutive;
  /* Mamba-1: `rate` is (heads, key_size), and each row of S decays by its own. It has one key head
   * and a value_size of 1, and neither a beta nor norms. */
  int32_t selective;
} fb_recurrence;

fb_status fb_recur(const fb_recurrence* recurrence, int32_t target, uintptr_t stream);

/* ---- Small products with weights of floats, such as a router's or LoRA's. ---- */

/* y (m, n) = scale * x (m, k) @ weight (n, k).T + addend. Any k and any alignment is served. */
typedef struct fb_dense_product {
  int64_t n, k;
  float scale;
  uintptr_t x, weight, y;
  uintptr_t addend;      /* of y's dtype; may be null, or y */
  int64_t addend_stride; /* from row to row: 0 for a bias */
} fb_dense_product;

/* They run side by side. */
typedef struct fb_dense {
  fb_dtype x_dtype, weight_dtype, y_dtype;
  int64_t m;
  int32_t count;
  fb_dense_product products[1 + FB_MOST_SIBLINGS];
} fb_dense;

fb_status fb_multiply_dense(const fb_dense* dense, int32_t target, uintptr_t stream);

/* ---- Mixtures of experts (MoE). ---- */

#define FB_MOST_EXPERTS 1024
#define FB_MOST_PAIRS 16777216 /* of a token and an expert */

typedef enum fb_scoring { FB_AS_GIVEN, FB_BY_SIGMOID, FB_BY_SOFTMAX, FB_BY_SUM } fb_scoring;

/* Each token takes the `top` experts with the largest score + bias, best first; a tie goes to the
 * lower. With groups, only the `top_groups` whose best two have the largest sum take part. */
typedef struct fb_router {
  fb_dtype dtype, weight_dtype;
  int32_t tokens, experts, top;
  int32_t groups, top_groups; /* 0 for none */
  fb_scoring scoring;         /* of the logits: any but FB_BY_SUM */
  fb_scoring weighting;       /* of the chosen scores: any but FB_BY_SIGMOID */
  float eps, scale;           /* added to FB_BY_SUM's divisor; multiplies the weights last */
  uintptr_t logits;           /* (tokens, experts). None of these arrays need be (16) */
  fb_strided bias;            /* (experts); may be null */
  uintptr_t choices;          /* int64 (tokens, top) */
  uintptr_t weights;          /* (tokens, top), of `weight_dtype` */
} fb_router;

fb_status fb_route(const fb_router* router, int32_t target, uintptr_t stream);

/* Pairs are sorted by expert, stably. Those whose choice is no expert come last, and count for
 * nothing. */
typedef struct fb_mixture {
  fb_dtype dtype, weight_dtype;
  int32_t tokens, experts, top;
  int64_t cols;
  uintptr_t tokens_rows;    /* (tokens, cols) */
  uintptr_t sorted_rows;    /* (tokens * top, cols) */
  uintptr_t choices;        /* int64 (tokens, top). This and the rest need not be (16) */
  uintptr_t weights;        /* (tokens, top), of `weight_dtype` */
  uintptr_t places;         /* int32 (tokens, top): each pair's sorted row */
  uintptr_t sorted_experts; /* int32 (tokens * top): each sorted row's expert, or the last */
  uintptr_t offsets;        /* experts + 1 int32, for a grouped product */
} fb_mixture;

/* From the choices and the tokens' rows, fills all but the weights. */
fb_status fb_dispatch(const fb_mixture* mixture, int32_t target, uintptr_t stream);

/* Fills the tokens' rows with the weighted sums of their sorted ones, from choices and places. */
fb_status fb_combine(const fb_mixture* mixture, int32_t target, uintptr_t stream);

/* ---- Choosing tokens. ---- */

#define FB_MOST_BANNED 1024

/* Finds the first of each row's largest logits, with NaN as the largest of all. Banned columns
 * count as minus infinity, and may hold that during the call. No array need be (16). */
typedef struct fb_greedy {
  fb_dtype dtype;
  int32_t rows, cols, banned_count;
  int64_t row_stride; /* in elements; rows do not overlap */
  uintptr_t logits;
  uintptr_t banned; /* int64 (banned_count); those that are no column count for nothing */
  uintptr_t tokens; /* int64 (rows) */
  uintptr_t report; /* the same again, for pinned memory; may be null */
} fb_greedy;

fb_status fb_pick(const fb_greedy* greedy, int32_t target, uintptr_t stream);

/* Of the tokens that each cut leaves, finds the first with the largest probability / noise. With
 * exponential noise, that is a draw. Tokens rank by score, and of two alike the later is higher.
 * No array need be (16). */
typedef struct fb_sampling {
  int32_t rows, cols;
  int32_t top_k; /* leaves the scores that are at least the k-th largest; 0 for all */
  float top_p;   /* then the first, and each token above which is less than this probability */
  float min_p;   /* then those that are at least this times as likely as the first */
  uintptr_t scores, noise; /* float32 (rows, cols) */
  uintptr_t tokens;        /* int64 (rows); -1 if a score is NaN or the largest is not finite */
} fb_sampling;

fb_status fb_sample(const fb_sampling* sampling, int32_t target, uintptr_t stream);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
