// The rows of the kernel table that round x to 8 bits, LLM.int8's included. Each is up to three
// steps: the weight is made ready, x is rounded, and a GEMM multiplies their codes.
#include <cmath>

#include "gpu/formats.cuh"
#include "gpu/int8/int8.cuh"
#include "gpu/kernels.cuh"
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

enum Kernel { kMma, kWgmma, kWgmmaOfNibbles };

// How the GEMM gets the weight.
enum Source {
  kStored,   // its own codes and scales
  kPadded,   // the same, in a copy whose rows are aligned
  kRounded,  // decoded, and rounded by output
  kNibbles   // its own codes, and a copy of its scales as cells
};

// What a product does, and where in the workspace.
struct Scheme {
  fb_rounding rounding;
  Source source;
  int64_t w_rows, depth, spans = 1, cell_pitch = 0;
  int cell_shift = 0, panel_steps = 0;
  int64_t x_codes, x_factors, w_codes, w_factors, maxima, marks, list, x_panel, w_panel, bytes = 0;

  Scheme(const fb_plan* plan, fb_activations type, Kernel kernel)
      : rounding(fb_rounding_of(plan->weight, plan->product, type)),
        w_rows(fb_plan_outputs(plan) * fb_max(plan->groups, 1)) {
    const fb_weight* w = plan->weight;
    const int64_t m = plan->m, k = fb_plan_inputs(plan);
    const bool is_aligned = k && k % kAccess == 0 && w->parts[FB_CODES] % kAccess == 0;
    source = kernel == kWgmmaOfNibbles ? kNibbles
             : !rounding.keeps_codes   ? kRounded
             : is_aligned              ? kStored
                                       : kPadded;
    depth = source == kStored ? k : fb_round_up(fb_max(k, 1), kStepBytes);
    if (rounding.span < k) spans = fb_ceil_div(k, rounding.span);
    if (source == kNibbles) {
      cell_shift = w->blocksize >= kUnit;
      cell_pitch = fb_round_up(k, 2 * kStepBytes) / kStrip >> cell_shift;
    }
    const bool has_outliers = plan->threshold > 0 && rounding.keeps_codes && k;
    if (has_outliers) {
      // Room for one column in eight, or for as many as fit in an amount too small to matter.
      constexpr int64_t kFreeBytes = 16 << 20;
      const int64_t all = fb_ceil_div(k * fb_dtype_bytes(plan->dtype), kStepBytes);
      const int64_t free_steps = kFreeBytes / ((m + w_rows) * kStepBytes);
      panel_steps = int(fb_min(all, fb_max(fb_ceil_div(all, 8), free_steps)));
    }
    x_codes = take(m * depth);
    x_factors = take(m * spans * sizeof(float));
    w_codes = take(w_rows * (source == kStored ? 0 : source == kNibbles ? 4 * cell_pitch : depth));
    w_factors = take(rounding.keeps_codes ? 0 : w_rows * sizeof(float));
    maxima = take(plan->product == FB_MATMUL ? w_rows * sizeof(uint32_t) : 0);
    marks = take(has_outliers ? depth : 0);
    list = take(has_outliers ? (1 + k) * sizeof(int) : 0);
    x_panel = take(m * panel_steps * kStepBytes);
    w_panel = take(w_rows * panel_steps * kStepBytes);
  }

 private:
  int64_t take(int64_t size) {
    const int64_t start = bytes;
    bytes += fb_round_up(size, 2 * kStepBytes);
    return start;
  }
};

// Indices of rows, columns and tiles have 32 bits.
bool fits(const fb_plan* plan) {
  constexpr int64_t kLongestSide = 1 << 28, kLongestSum = 1 << 23;
  const int64_t outputs = fb_plan_outputs(plan), w_rows = outputs * fb_max(plan->groups, 1);
  return plan->m < kLongestSide && w_rows < kLongestSide && fb_plan_inputs(plan) < kLongestSum &&
         fb_ceil_div(outputs, kOutputs) * slot_count(plan, kOutputs) < 1 << 30;
}

template <fb_activations kType, Kernel kKernel>
bool supports(const fb_plan* plan) {
  const Device& device = device_of(plan->target);
  const fb_weight* w = plan->weight;
  const bool is_llm_int8 = kType == FB_INT8_ACTIVATIONS && int8::is_plain(plan, FB_LINEAR) &&
                           !plan->exact && plan->m > FB_INT8_FEW_ROWS &&
                           w->cols <= FB_INT8_LONGEST_SUM;
  if ((plan->activations != kType && !is_llm_int8) || !fits(plan)) return false;
  if (kKernel == kWgmmaOfNibbles) {
    const Geometry geometry = geometry_of(w);
    if (plan->product != FB_LINEAR || plan->dtype == FB_FLOAT32 || w->blocksize < kStrip ||
        (geometry != kFlat4 && geometry != kBlock4) || !fb_is_4bit(w))
      return false;
  }
  if (kKernel != kMma) return device.has_wgmma;
  if (kType == FB_FP8_ACTIVATIONS) return device.capability >= 89 && has_fp8_mma();
  // Turing's tensor cores have no bfloat16, which the other dtypes' outliers need.
  return device.code >= (plan->threshold > 0 && plan->dtype != FB_FLOAT16 ? 80 : 75);
}

// Microseconds, fitted on an H100.
double gemm_time(const fb_plan* plan, Kernel kernel, int tile_rows, bool has_spans) {
  const Device& device = device_of(plan->target);
  const int64_t m = plan->m, k = fb_plan_inputs(plan), outputs = fb_plan_outputs(plan);
  const int64_t experts = fb_max(1, fb_min(plan->groups, m));
  const int64_t slots = fb_max(experts, fb_ceil_div(m, tile_rows) + plan->groups / 2);
  const int64_t waves = fb_ceil_div(fb_ceil_div(outputs, kOutputs) * slots, device.processors);
  const double step = kernel == kMma ? 0.6 : tile_rows > 128 ? 0.66 : has_spans ? 0.5 : 0.39;
  const double tile = (kernel == kMma ? 2 : 0.006 * tile_rows) + step * fb_ceil_div(k, kStepBytes);
  const double bytes = double(experts) * outputs * k * (kernel == kWgmmaOfNibbles ? 0.6 : 1);
  return 2 + fmax(waves * tile, 1.2 * bytes / device.bytes_per_microsecond);
}

int best_tile_rows(const fb_plan* plan, Kernel kernel, bool has_spans) {
  if (const char* x = getenv("FB_X_ROWS"); x && kernel != kMma && !has_spans) return atoi(x);
  const bool is_tall = kernel != kMma && !has_spans &&
                       gemm_time(plan, kernel, 256, false) < gemm_time(plan, kernel, 128, false);
  return is_tall ? 256 : 128;
}

template <fb_activations kType, Kernel kKernel>
double cost(fb_plan* plan) {
  const Scheme s(plan, kType, kKernel);
  const int tile_rows = plan->tuning[kTileRows] = best_tile_rows(plan, kKernel, s.spans > 1);
  plan->workspace_bytes = s.bytes;
  // As if so many bytes were moved for each weight.
  const double weight_bytes = s.source == kStored          ? 0
                              : s.source == kNibbles       ? 0.15
                              : plan->product == FB_LINEAR ? 2.3
                                                           : 4;
  const double bytes = 1.3 * plan->m * s.depth * (1 + fb_dtype_bytes(plan->dtype)) +
                       weight_bytes * s.w_rows * s.depth;
  return (s.panel_steps ? 12 : 2.5) + bytes / device_of(plan->target).bytes_per_microsecond +
         gemm_time(plan, kKernel, tile_rows, s.spans > 1);
}

WeightFactors stored_factors(const fb_weight* w) {
  const fb_format& f = w->format;
  return {reinterpret_cast<const void*>(w->parts[FB_SCALES]),
          f.scales == FB_F32 ? FB_FLOAT32 : f.scales == FB_F16 ? FB_FLOAT16 : FB_BFLOAT16,
          f.block_rows, int(fb_ceil_div(w->matrix_rows, f.block_rows)), f.gain};
}

fb_status pad_codes(const fb_context* context, const fb_weight* w, int8_t* to, int64_t depth) {
  FB_TRY(fb_backend_int8_clear(context, to, w->rows * depth));
  return check(cudaMemcpy2DAsync(to, depth, reinterpret_cast<const void*>(w->parts[FB_CODES]),
                                 w->cols, w->cols, w->rows, cudaMemcpyDefault, stream_of(context)),
               "copying a weight's codes");
}

fb_status multiply(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                   fb_activations type, Kernel kernel) {
  const Scheme s(plan, type, kernel);
  const fb_weight* w = plan->weight;
  int8_t* workspace = static_cast<int8_t*>(operands->workspace);
  auto floats_at = [&](int64_t offset) { return reinterpret_cast<float*>(workspace + offset); };
  auto words_at = [&](int64_t offset) { return reinterpret_cast<uint32_t*>(workspace + offset); };

  Rounding of_x = {};
  of_x.type = type, of_x.rotated = s.rounding.rotated, of_x.reach = 1, of_x.depth = int(s.depth);
  Rounding of_w = of_x;
  of_x.powers_of_two = s.rounding.powers_of_two;
  of_x.input_scale = s.rounding.is_own ? plan->input_scale : 0;
  of_x.span_lanes = s.spans > 1 ? int(s.rounding.span / kStrip) : 0;
  of_x.rows = plan->m, of_x.codes = workspace + s.x_codes, of_x.factors = floats_at(s.x_factors);

  Gemm g = {Product(plan, operands), type, of_x.codes, workspace + s.w_codes, of_x.depth};
  g.spans = int(s.spans), g.span_shift = s.spans > 1 ? shift_of(s.rounding.span / kStepBytes) : 0;
  g.x_factors = of_x.factors;
  g.w = s.rounding.keeps_codes
            ? stored_factors(w)
            : WeightFactors{floats_at(s.w_factors), FB_FLOAT32, 1, int(g.p.outputs), 1};
  if (s.source == kStored || s.source == kNibbles)
    g.w_codes = reinterpret_cast<const int8_t*>(w->parts[FB_CODES]);

  if (s.source == kPadded) {
    FB_TRY(pad_codes(context, w, workspace + s.w_codes, s.depth));
  } else if (s.source == kNibbles) {
    of_x.order = w->format.codes == FB_HIGH_NIBBLE_FIRST ? kAsHighNibbleFirst : kAsLowNibbleFirst;
    g.cells = {words_at(s.w_codes), int(s.cell_pitch), s.cell_shift};
#if FB_WITH_WGMMA
    FB_TRY(write_cells(context, plan, g.cells, floats_at(s.w_factors)));
#endif
  } else if (s.source == kRounded) {
    of_w.powers_of_two = true;  // which leaves MXFP4 and MXFP8 as they are
    while (ceil(127 * of_w.reach) * 127 * s.depth > INT32_MAX) of_w.reach /= 2;
    of_w.rows = s.w_rows, of_w.codes = workspace + s.w_codes, of_w.factors = floats_at(s.w_factors);
    FB_TRY(round_weight(context, plan, of_w, words_at(s.maxima)));
  }
  if (s.panel_steps) {
    of_x.limit = fb_int8_limit(plan->threshold);
    of_x.marks = reinterpret_cast<uint8_t*>(workspace + s.marks);
    g.outliers = reinterpret_cast<int*>(workspace + s.list), g.panel_steps = s.panel_steps;
    g.x_panel = workspace + s.x_panel, g.w_panel = workspace + s.w_panel;
    FB_TRY(fb_backend_int8_clear(context, of_x.marks, s.depth));
  }
  FB_TRY(round_x(context, g.p, of_x, !s.rounding.keeps_codes));
  if (s.panel_steps) FB_TRY(set_outliers_apart(context, g, of_x.marks));
#if FB_WITH_WGMMA
  if (kernel != kMma) return multiply_by_wgmma(context, plan, g, plan->tuning[kTileRows]);
#endif
  return multiply_by_mma(context, plan, g);
}

template <fb_activations kType, Kernel kKernel>
fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  return multiply(context, plan, operands, kType, kKernel);
}

template <fb_activations kType, Kernel kKernel>
constexpr fb_kernel row(const char* name) {
  return {name, supports<kType, kKernel>, cost<kType, kKernel>, run<kType, kKernel>, kType};
}

}  // namespace
}  // namespace fb::gemm8

using namespace fb::gemm8;

const fb_kernel fb_rounding_kernels[] = {
    row<FB_INT8_ACTIVATIONS, kMma>("int8_many_mma"),
    row<FB_FP8_ACTIVATIONS, kMma>("fp8_many_mma"),
#if FB_WITH_WGMMA
    row<FB_INT8_ACTIVATIONS, kWgmma>("int8_many_wgmma"),
    row<FB_FP8_ACTIVATIONS, kWgmma>("fp8_many_wgmma"),
    row<FB_FP8_ACTIVATIONS, kWgmmaOfNibbles>("fp8_nibbles_wgmma"),
#endif
    {}};

fb_status fb::int8::tensor_matmul(const fb_context* context, const int8_t* a, const int8_t* b,
                                  int32_t* sums, int64_t m, int64_t n, int64_t k) {
  fb_weight weight = {};
  weight.rows = n, weight.cols = k;
  fb_plan plan = {};
  plan.weight = &weight, plan.m = m, plan.dtype = FB_FLOAT32, plan.target = context->target;
  const Device& device = device_of(context->target);
  if (device.code < 75 || k % kAccess || !fits(&plan)) return FB_UNSUPPORTED;
  const fb_operands operands = {nullptr, nullptr, nullptr, sums, nullptr};
  const Gemm g = {Product(&plan, &operands), FB_INT8_ACTIVATIONS, a, b, int(k)};
#if FB_WITH_WGMMA
  if (device.has_wgmma)
    return multiply_by_wgmma(context, &plan, g, best_tile_rows(&plan, kWgmma, false));
#endif
  return multiply_by_mma(context, &plan, g);
}
