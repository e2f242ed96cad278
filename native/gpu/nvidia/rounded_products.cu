// The rows of the kernel table that round x to 8 bits, LLM.int8's included. Each is up to three
// steps: the weight is made ready, x is rounded, and a GEMM multiplies their codes.
#include <cmath>

#include "common/layers.h"
#include "gpu/formats.cuh"
#include "gpu/int8/int8.cuh"
#include "gpu/kernels.cuh"
#include "gpu/nvidia/rounding.cuh"
#if FB_WITH_WGMMA
#include "gpu/nvidia/wgmma_adapter.cuh"
#endif

namespace fb::gemm8 {
namespace {

enum Kernel { kMma, kWgmma, kWgmmaOfNibbles };
constexpr int kKernelTuning = kWarps;  // where a plan holds that

// The weight's own plan, and then those of its siblings.
fb_plan member_of(const fb_plan* plan, int member) {
  return member ? fb_sibling_plan(plan, member - 1) : *plan;
}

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
  int64_t w_rows, depth, spans = 1, cell_pitch = 0, cell_rows = 0;
  int cell_shift = 0, panel_steps = 0;
  int64_t x_codes, x_factors, w_codes, w_factors, maxima, decoded, marks, list, x_panel, w_panel,
      bytes = 0;

  // A sibling's parts come after all that is `taken`, and x's are the first weight's.
  Scheme(const fb_plan* plan, fb_activations type, Kernel kernel, int64_t taken = 0)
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
      cell_rows = fb_round_up(w_rows + kOutputs, kOutputs);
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
    bytes = fb_max(bytes, taken);
    w_codes = take(source == kStored    ? 0
                   : source == kNibbles ? 4 * cell_rows * cell_pitch
                                        : w_rows * depth);
    w_factors = take(rounding.keeps_codes ? 0 : w_rows * sizeof(float));
    maxima = take(plan->product == FB_MATMUL ? w_rows * sizeof(uint32_t) : 0);
    decoded = take(fb_is_trellis(w) ? fb_element_count(w) * sizeof(BFloat) : 0);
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
  if (fb_is_trellis(w) && !fb_is_rotated(w)) return false;  // it is decoded whole
  if (kKernel == kWgmmaOfNibbles) {
    const Geometry geometry = geometry_of(w);
    if (plan->product != FB_LINEAR || plan->dtype == FB_FLOAT32 || w->blocksize < kStrip ||
        (geometry != kFlat4 && geometry != kBlock4) || !fb_is_4bit(w) ||
        (plan->groups && fb_plan_outputs(plan) % 2))  // an expert's cells must be aligned
      return false;
  }
  if (kKernel != kMma) return device.has_wgmma;
  if (kType == FB_FP8_ACTIVATIONS) return device.capability >= 89 && has_fp8_mma();
  // Turing's tensor cores have no bfloat16, which the other dtypes' outliers need.
  return device.code >= (plan->threshold > 0 && plan->dtype != FB_FLOAT16 ? 80 : 75);
}

// Microseconds, fitted on an H100. The GEMM of a sibling fills the last wave of the one before.
double gemm_time(const fb_plan* plan, Kernel kernel, int tile_rows, bool has_spans) {
  const Device& device = device_of(plan->target);
  int64_t outputs = fb_plan_outputs(plan);
  for (int i = 0; i < plan->sibling_count; i++) outputs += plan->siblings[i].weight->rows;
  const int64_t m = plan->m, k = fb_plan_inputs(plan), experts = fb_max(1, fb_min(plan->groups, m));
  const int64_t slots = fb_max(experts, fb_ceil_div(m, tile_rows) + plan->groups / 2);
  const int64_t waves = fb_ceil_div(fb_ceil_div(outputs, kOutputs) * slots, device.processors);
  const double step = kernel == kMma                 ? 0.76
                      : kernel == kWgmmaOfNibbles    ? (tile_rows > 128 ? 0.71 : 0.53)
                      : tile_rows > 128 || has_spans ? 0.66
                                                     : 0.39;
  const double tile = (kernel == kMma ? 2 : 0.006 * tile_rows) + step * fb_ceil_div(k, kStepBytes);
  const double bytes = double(experts) * outputs * k * (kernel == kWgmmaOfNibbles ? 0.6 : 1);
  return 2 + fmax(waves * tile, 1.2 * bytes / device.bytes_per_microsecond);
}

int best_tile_rows(const fb_plan* plan, Kernel kernel, bool has_spans) {
  const bool is_tall = kernel != kMma && !has_spans &&
                       gemm_time(plan, kernel, 256, false) < gemm_time(plan, kernel, 128, false);
  return is_tall ? 256 : 128;
}

template <fb_activations kType, Kernel kKernel>
double cost(fb_plan* plan) {
  const Scheme s(plan, kType, kKernel);
  const int tile_rows = plan->tuning[kTileRows] = best_tile_rows(plan, kKernel, s.spans > 1);
  plan->tuning[kKernelTuning] = kKernel;
  constexpr double kClocksPerMicrosecond = 1700;
  const Device& device = device_of(plan->target);
  const double weight_clocks = s.source == kRounded   ? round_weight_clocks(plan, kType)
                               : s.source == kPadded  ? 0.2
                               : s.source == kNibbles ? 0.011
                                                      : 0;
  double clocks = 0;
  for (int i = 0; i <= plan->sibling_count; i++) {
    const fb_plan member = member_of(plan, i);
    const Scheme own(&member, kType, kKernel, i ? plan->workspace_bytes : 0);
    plan->workspace_bytes = own.bytes;
    clocks += weight_clocks * own.w_rows * own.depth / device.processors;
  }
  const double bytes = 1.3 * plan->m * s.depth * (1 + fb_dtype_bytes(plan->dtype));
  const double launches = s.panel_steps ? 12 : s.source == kRounded ? 5.5 : 2.5;
  return launches + bytes / device.bytes_per_microsecond + clocks / kClocksPerMicrosecond +
         gemm_time(plan, kKernel, tile_rows, s.spans > 1);
}

WeightFactors stored_factors(const fb_weight* w) {
  const fb_format& f = w->format;
  return {reinterpret_cast<const void*>(w->parts[FB_SCALES]),
          f.scales == FB_F32   ? FB_FLOAT32
          : f.scales == FB_F16 ? FB_FLOAT16
                               : FB_BFLOAT16,
          f.block_rows, int(fb_ceil_div(w->matrix_rows, f.block_rows)), f.gain};
}

fb_status pad_codes(const fb_context* context, const fb_weight* w, int8_t* to, int64_t depth) {
  FB_TRY(fb_backend_int8_clear(context, to, w->rows * depth));
  return check(cudaMemcpy2DAsync(to, depth, reinterpret_cast<const void*>(w->parts[FB_CODES]),
                                 w->cols, w->cols, w->rows, cudaMemcpyDefault, stream_of(context)),
               "copying a weight's codes");
}

template <class T>
T* in_workspace(const fb_operands* operands, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(operands->workspace) + offset);
}

Rounding rounding_of_x(const fb_plan* plan, const fb_operands* operands, const Scheme& s,
                       fb_activations type) {
  Rounding r = {};
  r.type = type, r.rotated = s.rounding.rotated, r.powers_of_two = s.rounding.powers_of_two;
  if (s.source == kNibbles)
    r.order =
        plan->weight->format.codes == FB_HIGH_NIBBLE_FIRST ? kAsHighNibbleFirst : kAsLowNibbleFirst;
  r.span_lanes = s.spans > 1 ? int(s.rounding.span / kStrip) : 0;
  r.input_scale = s.rounding.is_own ? plan->input_scale : 0;
  r.reach = 1, r.limit = fb_int8_limit(plan->threshold);
  if (s.panel_steps) r.marks = in_workspace<uint8_t>(operands, s.marks);
  r.rows = plan->m, r.depth = int(s.depth);
  r.codes = in_workspace<int8_t>(operands, s.x_codes);
  r.factors = in_workspace<float>(operands, s.x_factors);
  return r;
}

Gemm gemm_of(const fb_plan* plan, const fb_operands* operands, const Scheme& s, const Rounding& x) {
  const bool is_in_place = s.source == kStored || s.source == kNibbles;
  Gemm g = {Product(plan, operands), x.type, x.codes,
            is_in_place ? reinterpret_cast<const int8_t*>(plan->weight->parts[FB_CODES])
                        : in_workspace<int8_t>(operands, s.w_codes),
            x.depth};
  g.spans = int(s.spans), g.span_shift = s.spans > 1 ? shift_of(s.rounding.span / kStepBytes) : 0;
  g.x_factors = x.factors;
  g.w = s.rounding.keeps_codes ? stored_factors(plan->weight)
                               : WeightFactors{in_workspace<float>(operands, s.w_factors),
                                               FB_FLOAT32, 1, int(g.p.outputs), 1};
  if (s.source == kNibbles)
    g.cells = {in_workspace<uint32_t>(operands, s.w_codes), int(s.cell_rows), s.cell_shift};
  if (s.panel_steps) {
    g.outliers = in_workspace<int>(operands, s.list), g.panel_steps = s.panel_steps;
    g.x_panel = in_workspace<int8_t>(operands, s.x_panel);
    g.w_panel = in_workspace<int8_t>(operands, s.w_panel);
  }
  return g;
}

Adapter adapter_of(const fb_thin_product& p) {
  return {reinterpret_cast<const void*>(p.thin),
          reinterpret_cast<const void*>(p.factor.address),
          fb_dtype(p.factor.element),
          p.rank,
          p.factor.strides[2],
          p.factor.strides[3],
          p.scale};
}

fb_status prepare_weight(const fb_context* context, const fb_plan* plan,
                         const fb_operands* operands, const Scheme& s, const Gemm& g,
                         [[maybe_unused]] bool follows) {
  int8_t* codes = in_workspace<int8_t>(operands, s.w_codes);
  float* factors = in_workspace<float>(operands, s.w_factors);
  if (s.source == kStored) return FB_OK;
  if (s.source == kPadded) return pad_codes(context, plan->weight, codes, s.depth);
#if FB_WITH_WGMMA
  if (s.source == kNibbles) return write_cells(context, plan, g.cells, factors, follows);
#endif
  Rounding r = {};
  r.type = g.type, r.rotated = s.rounding.rotated;
  r.powers_of_two = true;  // which leaves MXFP4 and MXFP8 as they are
  for (r.reach = 1; ceil(127 * r.reach) * 127 * s.depth > INT32_MAX;) r.reach /= 2;
  r.rows = s.w_rows, r.depth = g.depth, r.codes = codes, r.factors = factors;
  return round_weight(
      context, plan, r, in_workspace<uint32_t>(operands, s.maxima),
      fb_is_trellis(plan->weight) ? in_workspace<BFloat>(operands, s.decoded) : nullptr);
}

// Calls visit(index, plan, operands, scheme) for the weight and for each sibling.
template <class Visit>
fb_status for_members(const fb_plan* plan, fb_operands operands, fb_activations type, Visit visit) {
  for (int64_t i = 0, taken = 0; i <= plan->sibling_count; i++) {
    const fb_plan member = member_of(plan, int(i));
    const Scheme s(&member, type, Kernel(plan->tuning[kKernelTuning]), taken);
    if (i) {
      operands.bias = reinterpret_cast<const void*>(plan->siblings[i - 1].bias);
      operands.y = reinterpret_cast<void*>(plan->siblings[i - 1].y);
    }
    FB_TRY(visit(int(i), &member, &operands, s));
    taken = s.bytes;
  }
  return FB_OK;
}

fb_status multiply(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                   fb_activations type, const Result* result,
                   const fb_thin_product* adapters = nullptr) {
  const Kernel kernel = Kernel(plan->tuning[kKernelTuning]);
  const Scheme first(plan, type, kernel);
  const Rounding x = rounding_of_x(plan, operands, first, type);
  const Product p(plan, operands);
  auto prepare = [&](int i, const fb_plan* own, const fb_operands* given, const Scheme& s) {
    return prepare_weight(context, own, given, s, gemm_of(own, given, s, x), i > 0);
  };
  FB_TRY(for_members(plan, *operands, type, prepare));
  if (x.marks) FB_TRY(fb_backend_int8_clear(context, x.marks, x.depth));
  const bool follows = !first.rounding.keeps_codes;
  FB_TRY(result ? round_result(context, p, *result, x, follows) : round_x(context, p, x, follows));
  auto finish = [&]([[maybe_unused]] int i, const fb_plan* own, const fb_operands* given,
                    const Scheme& s) {
    Gemm g = gemm_of(own, given, s, x);
    if (adapters) g.adapter = adapter_of(adapters[i]);
    if (x.marks) FB_TRY(set_outliers_apart(context, g, x.marks));
#if FB_WITH_WGMMA
    if (kernel != kMma) return multiply_by_wgmma(context, own, g, plan->tuning[kTileRows], i > 0);
#endif
    return multiply_by_mma(context, own, g);
  };
  return for_members(plan, *operands, type, finish);
}

template <fb_activations kType>
fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  return multiply(context, plan, operands, kType, nullptr);
}

template <fb_activations kType, Kernel kKernel>
constexpr fb_kernel row(const char* name) {
  return {name, supports<kType, kKernel>, cost<kType, kKernel>, run<kType>, kType};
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

bool fb::share_rounding(const fb_plan* plan) {
  const fb_weight* w = plan->weight;
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_weight* other = plan->siblings[i].weight;
    if (memcmp(&other->format, &w->format, sizeof w->format) || other->blocksize != w->blocksize ||
        (other->parts[FB_CODES] | w->parts[FB_CODES]) % kAccess)
      return false;
  }
  return plan->activations && !plan->threshold;
}

bool fb_backend_takes_result(const fb_plan* plan, const fb_programs* programs,
                             const fb_operands* operands) {
  if (!fb_plan_outputs(plan)) return false;
  if (!plan->activations) return fb::mma_rows::takes_result(plan, *programs, operands->x);
  return !plan->threshold && !plan->weight->format.permuted &&
         can_round_result(fb::Product(plan, operands), {programs, true});
}

fb_status fb_backend_multiply_result(const fb_context* context, const fb_plan* plan,
                                     const fb_programs* programs, bool keeps_x,
                                     const fb_operands* operands) {
  if (!plan->activations)
    return fb::mma_rows::multiply_result(context, plan, *programs, keeps_x, operands);
  const Result result = {programs, keeps_x};
  return multiply(context, plan, operands, plan->activations, &result);
}

bool fb_backend_takes_adapters(const fb_plan* plan, const fb_thin_products* adapters) {
  for (int i = 0; i < adapters->count; i++) {
    const fb_thin_product& p = adapters->products[i];
    const int64_t last =
        int64_t(p.rank) * p.factor.strides[2] + int64_t(p.cols) * p.factor.strides[3];
    if (last > INT32_MAX || 2 * p.rank > kStepBytes || (plan->activations && 2 * p.rank % kAccess))
      return false;
  }
  if (plan->groups || plan->threshold || plan->weight->format.permuted ||
      fb_is_trellis(plan->weight))
    return false;
#if FB_WITH_WGMMA
  if (!plan->activations)
    return adapters->count == 1 && fb::wgmma_tiles::takes_adapter(plan, adapters->products[0]);
#endif
  return plan->activations && plan->tuning[kKernelTuning] != kMma && plan->dtype != FB_FLOAT32;
}

fb_status fb_backend_multiply_adapted(const fb_context* context, const fb_plan* plan,
                                      const fb_thin_products* adapters,
                                      const fb_operands* operands) {
#if FB_WITH_WGMMA
  if (!plan->activations)
    return fb::wgmma_tiles::run_adapted(context, plan, operands, adapters->products[0]);
#endif
  return multiply(context, plan, operands, plan->activations, nullptr, adapters->products);
}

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
    return multiply_by_wgmma(context, &plan, g, best_tile_rows(&plan, kWgmma, false), false);
#endif
  return multiply_by_mma(context, &plan, g);
}
