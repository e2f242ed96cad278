/* The C ABI between the Python loader and the fewbits libraries. It is private: the libraries ship
 * with their loader. cffi parses this file too, less its preprocessor conditionals and the lines
 * between them, so it holds only plain declarations and integer #defines. fewbits_layers.h has the
 * rest of a transformer's layer.
 *
 * Rules for every call:
 * - It returns a status. After a failure, fb_last_error() has this thread's message. Nothing
 *   prints or exits.
 * - `target` says where it runs: a GPU's ordinal, or an instruction set in the CPU library.
 * - A uintptr_t is an address on the target, owned by the caller; 0 is null. Arrays are contiguous,
 *   row-major and aligned to their element. On a GPU, those marked (16) are aligned to 16 bytes.
 *   Outputs do not overlap inputs.
 * - On a GPU, compute calls only enqueue work on `stream`. They neither allocate nor wait, and they
 *   leave the current device as it was. The CPU library ignores `stream` and returns when done.
 * - Workspace (16) need not be initialised and is free again once the call's work has run. */
#ifndef FEWBITS_H
#define FEWBITS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

#define FB_ABI_VERSION 3

typedef enum fb_status {
  FB_OK = 0,
  FB_BAD_ARGUMENT = 1,
  FB_UNSUPPORTED = 2,
  FB_OUT_OF_MEMORY = 3,
  FB_DEVICE_ERROR = 4
} fb_status;

typedef enum fb_dtype { FB_FLOAT32 = 0, FB_FLOAT16 = 1, FB_BFLOAT16 = 2 } fb_dtype;

/* ---- The library. These calls touch no driver, so they work on a machine without one. ---- */

int32_t fb_abi_version(void);

/* Valid until this thread's next failing call. */
const char* fb_last_error(void);

/* A JSON object. Every library has "family". The CPU's adds "features" (names) and "targets":
 * [{"name": "avx2", "usable": true, "reason": ""}, ...], slowest first, indexed by `target`.
 * A GPU's adds "toolkit" ("13.0"), "machine_code" (["80", "90a"]) and "ptx" (["80"]). */
const char* fb_describe(void);

/* Threads the CPU library may use; 0 restores the default. GPU libraries ignore it and report 1. */
fb_status fb_set_num_threads(int32_t count);
int32_t fb_get_num_threads(void);

/* Ends the calling thread's OpenMP team, if it has one, until it next needs it. While two teams
 * outnumber the processors, GNU's runtime sleeps between calls, which doubles a decode step. */
void fb_release_team(void);

/* ---- Memory, for callers with no framework. The CPU library answers FB_UNSUPPORTED. ---- */

/* Pinned memory lives on the host; kernels on any GPU can use the same address. */
typedef enum fb_memory { FB_DEVICE_MEMORY = 0, FB_PINNED_MEMORY = 1 } fb_memory;

/* The address is aligned to 256 bytes. fb_free first waits for all work on the target. */
fb_status fb_allocate(uintptr_t* address, int64_t bytes, fb_memory kind, int32_t target);
fb_status fb_free(uintptr_t address, fb_memory kind, int32_t target);

/* Between any two of host and device, in stream order. Synchronize before reading a host result. */
fb_status fb_copy(uintptr_t to, uintptr_t from, int64_t bytes, int32_t target, uintptr_t stream);
fb_status fb_zero(uintptr_t address, int64_t bytes, int32_t target, uintptr_t stream);
fb_status fb_synchronize(int32_t target, uintptr_t stream);

/* Later work on `stream` waits for the work now queued on `earlier`. The host does not wait. If
 * only one of them is being captured in a graph, nothing can order them, and nothing is done. */
fb_status fb_stream_wait(uintptr_t earlier, int32_t target, uintptr_t stream);

/* An event marks the work now queued on `stream`. Retiring it, once that work is done, frees it and
 * sets it to 0; before then it changes nothing. While `stream` is being captured, recording gives 0
 * and retiring changes nothing. The SYCL library answers FB_UNSUPPORTED. */
fb_status fb_record_event(uintptr_t* event, int32_t target, uintptr_t stream);
fb_status fb_retire_event(uintptr_t* event, int32_t target, uintptr_t stream);

/* Reads `bytes` at `address` (16) as fast as the target can: the floor of a benchmark. May write
 * four meaningless bytes at `sink`. */
fb_status fb_read(uintptr_t address, int64_t bytes, uintptr_t sink, int32_t target,
                  uintptr_t stream);

/* ---- Quantized weights. docs/formats.md defines the bytes. ---- */

/* How a number is stored. */
typedef enum fb_number {
  FB_ABSENT,
  FB_F32,
  FB_F16,
  FB_BF16,
  FB_I8,
  FB_U8,
  FB_E4M3,
  FB_E8M0,
  FB_E8M0_HALF,        /* 2^(byte - 128), for every byte */
  FB_LOOKUP,           /* a byte that indexes 256 float32 */
  FB_LOW_NIBBLE_FIRST, /* 4 bits that index `levels` */
  FB_HIGH_NIBBLE_FIRST,
  FB_U4,      /* two to a byte, the low one first */
  FB_PLANES,  /* `bits` bits, in planes of 4, 2 and 1 */
  FB_IQ2_XXS, /* GGUF's blocks less their float16, whose fields name rows of a grid */
  FB_IQ2_XS,
  FB_IQ2_S,
  FB_IQ3_XXS,
  FB_IQ3_S,
  FB_IQ1_S,
  FB_IQ1_M,
  FB_TRELLIS_3INST, /* a 16-bit window on a ring of bits, through one of three codebooks */
  FB_TRELLIS_MCG,
  FB_TRELLIS_MUL1
} fb_number;

/* An element is ((level - zero point) * scale + min) * gain, rounded to float32 after each step.
 * A nested scale or min is the stored number times its run's. common/decode.h spells it out.
 *
 * Planes and grids are narrow codes. A code's lowest bits are in
 * the widest plane. Each plane is a part: a plain stream of fields, the lowest first. A row is
 * a multiple of 8 codes, and the levels are the first two continued evenly, in whole numbers.
 * Grids have blocks of 256 and float16 scales, and common/grids.h describes them.
 *
 * With trellis codes, a block of levels goes through a Hadamard transform on each side, and is then
 * multiplied by a scale for each row and one for each column. Its sides are powers of two from 16
 * to 128, and the codes are padded to whole blocks. Such a weight is not empty. */
typedef struct fb_format {
  fb_number codes;        /* nibbles, FB_I8, FB_U8, FB_E4M3, FB_LOOKUP, narrow codes or a trellis */
  fb_number scales;       /* up to FB_LOOKUP, or for planes FB_U4 in even runs; of the mins too */
  fb_number nested;       /* FB_ABSENT or a float; FB_F32 if the scales are FB_LOOKUP */
  int32_t nested_divides; /* instead of multiplying */
  int32_t zero_points;
  int32_t mins;       /* never together with zero points */
  int32_t permuted;   /* columns are stored in another order */
  int32_t flat;       /* blocks run on across rows; else a row's last may be short */
  int32_t block_rows; /* rows of a matrix that share their blocks; its last ones may be fewer */
  int32_t center;     /* the middle of the levels in use, which a kernel may subtract from them */
  int32_t bits;       /* of planes: 1, 2, 3, 5, 6 or 7 */
  int32_t tile_words; /* of a trellis: the 32-bit words that hold 16 x 16 levels, 8 to 64 */
  int32_t sections;   /* of a trellis: equal runs of a matrix's rows, each coded by itself */
  float gain;
  float levels[16];
} fb_format;

typedef enum fb_part {
  FB_CODES,         /* row-major, and rows are not padded */
  FB_SCALES,        /* one per block */
  FB_TABLE,         /* of FB_LOOKUP codes */
  FB_NESTED_SCALES, /* one per run of nested_blocksize blocks */
  FB_NESTED_TABLE,  /* of FB_LOOKUP scales */
  FB_NESTED_OFFSET, /* one float32, added to each FB_LOOKUP scale last */
  FB_ZERO_POINTS,   /* an int8 per block */
  FB_MINS,          /* as the scales */
  FB_NESTED_MINS,   /* as the nested scales */
  FB_POSITIONS,     /* for each matrix, `cols` int32: where each column is stored */
  FB_INPUT_SCALES,  /* of a trellis: for each section, `cols` of them. Its scales are the rows' */
  FB_HIGH_CODES,    /* the second plane */
  FB_TOP_CODES,     /* the third */
  FB_PARTS
} fb_part;

/* `cols` is the last dimension, and `rows` the product of the rest. The CPU takes parts at any
 * address. A GPU takes them aligned to their elements, and is faster with (16). A description that
 * breaks a rule above is refused. */
typedef struct fb_weight {
  uint32_t size; /* sizeof(fb_weight) */
  fb_format format;
  int64_t rows;
  int64_t cols;
  int64_t matrix_rows; /* the last dimension but one: the rows of one expert */
  int64_t blocksize;
  int64_t nested_blocksize;  /* 0 unless nested. Unless blocks are flat, it divides a row's */
  uintptr_t parts[FB_PARTS]; /* those that the format lacks are ignored */
} fb_weight;

typedef enum fb_method { FB_ABSMAX = 0, FB_SEARCH = 1 } fb_method;

typedef struct fb_quantize_options {
  uint32_t size;
  fb_method method;
  const float* levels;  /* for FB_LOOKUP codes: 256 finite levels on the host, in any order; null
                           for the signed dynamic map. Read before the call returns. */
  uintptr_t importance; /* FB_SEARCH: `cols` non-negative float32 weights; may be null */
  uintptr_t not_finite; /* an int32, set to 1 if a value is NaN or infinite, else 0; may be null */
  /* For GGUF's types, which only the CPU library writes, and else 0: the bits of a code in a file,
   * and of a nested scale. With them, `not_finite` gets the flags below. */
  int32_t code_bits;
  int32_t scale_bits;
} fb_quantize_options;

#define FB_NOT_FINITE 1
/* A value is too large for a float16 scale, and spoils its block too. */
#define FB_BEYOND_SCALES 2

fb_status fb_quantize_workspace(const fb_weight* weight, const fb_quantize_options* options,
                                int64_t* bytes);

/* Fills every part that `weight` points to, tables and offset included, from `values` (16).
 * Here the parts must be aligned as (16) too. FB_UNSUPPORTED for a format that has no encoder. */
fb_status fb_quantize(const fb_weight* weight, const fb_quantize_options* options, uintptr_t values,
                      fb_dtype dtype, uintptr_t workspace, int32_t target, uintptr_t stream);

/* Finds the trellis codes nearest to each of `count` tiles of 16 x 16 finite float32, which it then
 * replaces with their levels. Every library finds the same, but the SYCL one answers
 * FB_UNSUPPORTED. A GPU searches as many at once as its workspace (16) has room for. The CPU needs
 * none. */
fb_status fb_search_trellis(const fb_format* format, uintptr_t tiles, int64_t count,
                            uintptr_t codes, uintptr_t workspace, int64_t workspace_bytes,
                            int32_t target, uintptr_t stream);

/* Writes narrow codes as nibbles, the low one first, or from 5 bits up as bytes that hold their
 * levels. A grid's own scales go to `scales`, as int8. Only the CPU library does. */
fb_status fb_widen(const fb_weight* weight, uintptr_t codes, uintptr_t scales, int32_t target);

/* `out` (16) is (rows, cols). */
fb_status fb_dequantize(const fb_weight* weight, uintptr_t out, fb_dtype dtype, int32_t target,
                        uintptr_t stream);

/* `out` (16) is (count, cols). Indices are signed, of `index_bytes` 4 or 8. One outside [0, rows)
 * gives a row of NaN. */
fb_status fb_embedding(const fb_weight* weight, uintptr_t indices, int32_t index_bytes,
                       int64_t count, uintptr_t out, fb_dtype dtype, int32_t target,
                       uintptr_t stream);

/* ---- Repacking: moving a checkpoint's codes and scales into the order of a weight's parts. ----
 */

#define FB_REPACK_AXES 6
#define FB_REPACK_FIELDS 2

/* The source is a string of bits, lowest first. The field of element (i, j, ...) starts at bit
 * start + i * strides[0] + j * strides[1] + ... */
typedef struct fb_bit_field {
  int32_t bits; /* 1 to 32 */
  int32_t shift;
  int64_t start;
  int64_t strides[FB_REPACK_AXES];
} fb_bit_field;

/* Each element of `out` is the low `bits` of addend + (field << shift) + (field << shift) ... */
typedef struct fb_repacking {
  int32_t axes;
  int64_t shape[FB_REPACK_AXES];
  int32_t bits; /* 8, 16 or 32; or 4, 2 or 1, lowest first, if the last axis is whole bytes */
  uint32_t addend;
  int32_t field_count;
  fb_bit_field fields[FB_REPACK_FIELDS];
  uintptr_t order; /* an int32 to stand in for each index of the last axis; may be null */
  uintptr_t source;
  int64_t source_bytes; /* no field may end past these, and none does whatever `order` holds */
  uintptr_t out;
} fb_repacking;

fb_status fb_repack(const fb_repacking* repacking, int32_t target, uintptr_t stream);

/* ---- Products with a weight W of shape (N, K): planned once, then run any number of times. ----
 */

typedef enum fb_product {
  FB_LINEAR = 0, /* y (M, N) = x (M, K) @ W.T + bias */
  FB_MATMUL = 1  /* y (M, K) = x (M, N) @ W */
} fb_product;

/* What x is rounded to first. common/activations.h says how. */
typedef enum fb_activations {
  FB_UNROUNDED = 0,
  FB_INT8_ACTIVATIONS = 1,
  FB_FP8_ACTIVATIONS = 2 /* E4M3 */
} fb_activations;

#define FB_ANY_KERNEL -1

/* A further weight that meets the same x, as k and v do beside q. It has its own bias and y. */
typedef struct fb_sibling {
  const fb_weight* weight;
  uintptr_t bias; /* may be null */
  uintptr_t y;    /* (16) */
} fb_sibling;

#define FB_MOST_SIBLINGS 3

typedef struct fb_plan {
  /* The caller's request. */
  uint32_t size;
  fb_product product;
  const fb_weight* weight; /* must outlive the plan */
  int64_t m;
  int64_t groups; /* 0, or E for a weight of E stacked experts, each of N = rows / E */
  fb_dtype dtype; /* of x and y */
  fb_dtype bias_dtype;
  int32_t exact;              /* plain float32 arithmetic */
  float threshold;            /* LLM.int8: an |x| this large marks an outlier column; 0 for none */
  fb_activations activations; /* not with `exact`. FB_UNROUNDED on return if x has few rows */
  /* What a code of 1 stands for in all of x, which is then clipped; 0 for scales that follow x. It
   * counts only for FB_LINEAR, and a weight whose codes are of the activations' type. */
  float input_scale;
  int32_t has_dense; /* the caller could decode the weight and use a dense matmul of its own */
  int32_t target;
  int32_t kernel; /* a row of the kernel table or FB_ANY_KERNEL; the row chosen on return */
  /* For FB_LINEAR without groups. Only a kernel that serves them all in one launch is chosen. */
  int32_t sibling_count;
  fb_sibling siblings[FB_MOST_SIBLINGS];

  /* The library's answer. */
  int32_t use_dense; /* the caller's dense matmul is fastest: do not call fb_multiply */
  int64_t workspace_bytes;
  double microseconds; /* a rough estimate, for comparing plans */
  int32_t tuning[8];   /* the chosen kernel's own */
} fb_plan;

/* The name of a row of the kernel table, or null past its end. */
const char* fb_kernel_name(int32_t kernel);

/* FB_UNSUPPORTED if a forced kernel cannot do this work, or no kernel takes such activations. */
fb_status fb_make_plan(fb_plan* plan);

/* x and y are (16). `bias` has N elements; it may be null, and must be for FB_MATMUL and groups.
 * With groups, `offsets` is E + 1 int32: rows offsets[e] to offsets[e + 1] of x use expert e, and
 * rows outside offsets[0] to offsets[E] become zero. Offsets that decrease or leave [0, M] give
 * unspecified values in y but never an access out of bounds. */
fb_status fb_multiply(const fb_plan* plan, uintptr_t x, uintptr_t bias, uintptr_t offsets,
                      uintptr_t y, uintptr_t workspace, uintptr_t stream);

/* ---- The primitives of LLM.int8. ---- */

/* Quantizes `values` (16), of shape (rows, cols), into `codes` (16) with one float32 scale per row,
 * or per column if `by_column`. With a threshold above 0, outliers are left out of the scales, and
 * `outliers` (`cols` bytes) gets 1 for each column that holds one, else 0. By row, such columns are
 * zeroed whole; by column, only the outliers are. */
fb_status fb_int8_quantize(uintptr_t values, fb_dtype dtype, int64_t rows, int64_t cols,
                           int32_t by_column, float threshold, uintptr_t codes, uintptr_t scales,
                           uintptr_t outliers, int32_t target, uintptr_t stream);

/* int32 sums (M, N) = int8 a (M, K) @ int8 b (N, K).T, all (16). Exact while they fit in int32. */
fb_status fb_int8_matmul(uintptr_t a, uintptr_t b, uintptr_t sums, int64_t m, int64_t n, int64_t k,
                         int32_t target, uintptr_t stream);

/* out (16) = sums (16) * row_scales[i] * col_scales[j] / 127^2 + bias[j]; `bias` may be null. */
fb_status fb_int8_rescale(uintptr_t sums, uintptr_t row_scales, uintptr_t col_scales,
                          uintptr_t bias, fb_dtype bias_dtype, uintptr_t out, fb_dtype dtype,
                          int64_t m, int64_t n, int32_t target, uintptr_t stream);

/* ---- Optimizers. docs/optimizers.md gives the rules. ---- */

typedef enum fb_rule {
  FB_ADAM = 0,
  FB_ADEMAMIX = 1,
  FB_LION = 2,
  FB_SGD = 3,
  FB_RMSPROP = 4,
  FB_ADAGRAD = 5
} fb_rule;

/* How a tensor's norms scale its step. They make FB_ADAM into LAMB and FB_SGD into LARS. */
typedef enum fb_trust { FB_NO_TRUST = 0, FB_TRUST_RATIO = 1, FB_TRUST_CLIP = 2 } fb_trust;

/* A parameter has up to three states. Those in brackets are optional, and switch their feature on.
 * In 8 bits, the ones marked + use the unsigned dynamic map and the rest the signed one.
 *
 *   slot          0            1                        2
 *   FB_ADAM       average      + average square         [+ its maximum: AMSGrad]
 *   FB_ADEMAMIX   average      + average square         slow average
 *   FB_LION       average
 *   FB_SGD        [momentum]
 *   FB_RMSPROP    [momentum]   + average square         [average: slot 1 is then the variance]
 *   FB_ADAGRAD                 + sum of squares */
#define FB_SLOTS 3
#define FB_STATE_BLOCKSIZE 256

typedef struct fb_optimizer {
  uint32_t size;
  fb_rule rule;
  fb_trust trust;
  int32_t slots;               /* bit i is set if slot i is in use */
  int32_t decoupled_decay;     /* else weight decay is added to the gradient */
  int32_t bias_correction;     /* FB_ADAM and FB_ADEMAMIX */
  int32_t nesterov;            /* FB_SGD */
  int32_t skip_zeros;          /* an element whose gradient is zero is left alone */
  int32_t stochastic_rounding; /* of bfloat16 parameters */
  uint64_t seed;               /* of that rounding */
  uintptr_t lr_address;        /* a float32 that stands in for `lr`; may be null */
  double lr;
  double gradient_scale; /* negative to maximize */
  double weight_decay;
  double eps;
  double beta1; /* also the momentum of FB_SGD and FB_RMSPROP */
  double beta2; /* also the smoothing constant of FB_RMSPROP */
  double beta3;
  double alpha;        /* FB_ADEMAMIX: the weight of the slow average */
  double alpha_warmup; /* in steps; 0 for none */
  double beta3_warmup;
  double dampening;
  double lr_decay;
  double initial_accumulator; /* FB_ADAGRAD: added to the sum at step 1 */
  double trust_coefficient;
} fb_optimizer;

/* Arrays that are all aligned as (16) are faster. States may be in pinned memory. */
typedef struct fb_parameter {
  uintptr_t values;
  uintptr_t gradient;
  int64_t count;
  uintptr_t states[FB_SLOTS]; /* `count` float32, or uint8 codes if there are scales */
  uintptr_t scales[FB_SLOTS]; /* a float32 per FB_STATE_BLOCKSIZE codes; for all slots or none */
  int64_t step;               /* this step's number, from 1 */
  uintptr_t
      counter; /* if not null, an int64 of steps done, which a step advances and uses instead */
  fb_dtype dtype;
  fb_dtype gradient_dtype;
} fb_parameter;

/* In these calls, `parameters` is on the host and is read before the call returns. No two of its
 * arrays or counters overlap. One workspace size serves both of the calls that follow. */
fb_status fb_optimizer_workspace(const fb_optimizer* optimizer, const fb_parameter* parameters,
                                 int32_t count, int64_t* bytes);

/* Changes nothing but `norms`: two float64 per parameter, the sums of squares behind its trust
 * ratio. Those of a parameter's shards add up to the whole's. */
fb_status fb_optimizer_measure(const fb_optimizer* optimizer, const fb_parameter* parameters,
                               int32_t count, uintptr_t norms, uintptr_t workspace, int32_t target,
                               uintptr_t stream);

/* Updates parameters and states in place. If `norms` is null, it measures any that it needs. */
fb_status fb_optimizer_step(const fb_optimizer* optimizer, const fb_parameter* parameters,
                            int32_t count, uintptr_t norms, uintptr_t workspace, int32_t target,
                            uintptr_t stream);

/* ---- JAX: XLA calls the functions above through one handler. ---- */

typedef enum fb_xla_operation {
  FB_XLA_QUANTIZE,
  FB_XLA_DEQUANTIZE,
  FB_XLA_EMBEDDING,
  FB_XLA_MULTIPLY,
  FB_XLA_STEP /* of one parameter */
} fb_xla_operation;

/* What a buffer is for. */
typedef enum fb_xla_role {
  FB_XLA_X, /* also the values to quantize, and a gradient */
  FB_XLA_Y, /* also a parameter */
  FB_XLA_WORKSPACE,
  FB_XLA_IMPORTANCE,
  FB_XLA_NOT_FINITE,
  FB_XLA_BIAS,
  FB_XLA_INDICES, /* also offsets */
  FB_XLA_LR,
  FB_XLA_COUNTER,
  FB_XLA_PART,                                   /* one per fb_part */
  FB_XLA_STATE = FB_XLA_PART + FB_PARTS,         /* one per slot */
  FB_XLA_STATE_SCALES = FB_XLA_STATE + FB_SLOTS, /* likewise */
  FB_XLA_ROLES = FB_XLA_STATE_SCALES + FB_SLOTS
} fb_xla_role;

#define FB_XLA_MOST_BUFFERS 24

/* The bytes of a custom call's only attribute. It holds no addresses, and the sizes of the buffers
 * are not checked against it. Fields mean what they do in the functions above. */
typedef struct fb_xla_call {
  fb_xla_operation operation;
  int32_t cpu_target;                 /* -1 if the CPU may not be used */
  int64_t workspace_bytes;            /* of that buffer; the CPU library allocates its own */
  uint8_t roles[FB_XLA_MOST_BUFFERS]; /* of the arguments, then of the results */
  fb_weight weight;
  fb_optimizer optimizer;
  int64_t m; /* also the number of indices, or of a parameter's elements */
  int64_t groups;
  fb_product product;
  fb_dtype dtype;
  fb_dtype bias_dtype;
  fb_dtype gradient_dtype;
  int32_t exact;
  float threshold;
  fb_activations activations;
  int32_t index_bytes;
  fb_method method;
  int32_t has_levels;
  float levels[256];
} fb_xla_call;

/* An XLA_FFI_Handler. */
void* fb_xla_handler(void* call_frame);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
