// The fused step: decode, update, move the parameter and encode again, in one pass over memory.
// Each tensor is one launch. A work-group takes a block of 256 elements, so that a new scale is one
// reduction. The coefficients need float64, so the host makes them unless they depend on something
// that is on the device.
#include "xpu/levels.hpp"
#include "xpu/vector.hpp"
// After the vector that it is written over.
#include "common/optimizer_rule.h"

namespace fb {
namespace {

static_assert(kThreads == FB_STATE_BLOCKSIZE);
constexpr float kDecades[8] = {FB_DECADE_TABLE};

// Tensors take turns, so one serves them all. A pair of sums for each block follows it.
struct alignas(sycl::float2) StepScratch {
  fb_coefficients coefficients;

  sycl::float2* sums() { return reinterpret_cast<sycl::float2*>(this + 1); }
};

struct Tensor {
  fb_parameter parameter;
  fb_rule rule;
  int slots;
  fb_coefficients from_host;
  const fb_coefficients* from_device;  // if not null, these count instead
  sycl::float2* sums;                  // by block, when measuring
};

FB_DEVICE void encode_slot(const Tensor& t, int slot, int64_t block, const Item& item, float state,
                           uint32_t step) {
  const bool is_signed = fb_slot_is_signed(t.rule, slot);
  const int64_t index = block * kThreads + item.get_local_id(0);
  // No item passes this before all have decoded with the old scale.
  const float largest =
      sycl::reduce_over_group(item.get_group(), sycl::fabs(state), sycl::maximum<float>());
  const float scale = fb_state_scale(largest, is_signed);
  if (item.get_group().leader()) reinterpret_cast<float*>(t.parameter.scales[slot])[block] = scale;
  if (index < t.parameter.count)
    reinterpret_cast<uint8_t*>(t.parameter.states[slot])[index] =
        fb_encode_state(state, fb_state_factor(scale), is_signed,
                        fb_state_noise(slot, uint32_t(index), step), kDecades);
}

template <bool kMeasuring>
FB_DEVICE void update_block(const Tensor& t, int64_t block, const Item& item) {
  const fb_parameter& p = t.parameter;
  fb_coefficients c = t.from_host;
  if (t.from_device) c = *t.from_device;
  const int64_t index = block * kThreads + item.get_local_id(0);
  const bool exists = index < p.count, quantized = fb_has_8bit_state(&p, t.slots);
  void* values = reinterpret_cast<void*>(p.values);

  float state[FB_SLOTS] = {}, before = 0, after = 0;
  if (exists) {
#pragma unroll
    for (int s = 0; s < FB_SLOTS; s++) {
      if (!(t.slots >> s & 1)) continue;
      const float* map = kDynamicMaps[fb_slot_is_signed(t.rule, s)];
      state[s] = quantized ? map[reinterpret_cast<const uint8_t*>(p.states[s])[index]] *
                                 reinterpret_cast<const float*>(p.scales[s])[block]
                           : reinterpret_cast<const float*>(p.states[s])[index];
    }
    before = load(values, p.dtype, index);
    const float gradient = load(reinterpret_cast<const void*>(p.gradient), p.gradient_dtype, index);
    after = fb_update(t.rule, t.slots, &c, before, gradient, state, kMeasuring ? 0 : before);
  }

  if constexpr (kMeasuring) {
    const sycl::float2 sums = {
        sycl::reduce_over_group(item.get_group(), before * before, sycl::plus<float>()),
        sycl::reduce_over_group(item.get_group(), after * after, sycl::plus<float>())};
    if (item.get_group().leader()) t.sums[block] = sums;
    return;
  }
  if (c.rounding_key && p.dtype == FB_BFLOAT16)
    after = fb_round_at_random(after, uint32_t(index), c.rounding_key);
  if (exists) store(values, p.dtype, index, after);
#pragma unroll
  for (int s = 0; s < FB_SLOTS; s++) {
    if (!(t.slots >> s & 1)) continue;
    if (quantized)
      encode_slot(t, s, block, item, state[s], c.step);
    else if (exists)
      reinterpret_cast<float*>(p.states[s])[index] = state[s];
  }
}

fb_status make_coefficients(const fb_context* context, const fb_optimizer& optimizer,
                            const fb_parameter& parameter, bool measuring, const fb_norms* norms,
                            fb_coefficients* out) {
  FB_TRY(require_float64(context, "a step with a trust ratio, or a rate or count on the device,"));
  return run_once(context, [=] {
    *out = fb_make_coefficients(&optimizer, fb_take_step(&parameter, measuring), measuring, norms);
  });
}

fb_status add_block_sums(const fb_context* context, const sycl::float2* sums, int64_t blocks,
                         fb_norms* norms) {
  return for_groups<NothingShared>(context, 1, [=](int64_t, Item item, NothingShared&) {
    fb_norms mine = {0, 0};
    for (int64_t block = item.get_local_id(0); block < blocks; block += kThreads)
      mine.values += sums[block][0], mine.direction += sums[block][1];
    mine = {sycl::reduce_over_group(item.get_group(), mine.values, sycl::plus<double>()),
            sycl::reduce_over_group(item.get_group(), mine.direction, sycl::plus<double>())};
    if (item.get_group().leader()) *norms = mine;
  });
}

template <bool kMeasuring>
fb_status run_optimizer(const fb_context* context, const fb_optimizer_job& job) {
  const fb_optimizer& o = *job.optimizer;
  StepScratch* scratch = static_cast<StepScratch*>(job.scratch);
  for (int32_t i = 0; i < job.count; i++) {
    const fb_parameter& p = job.parameters[i];
    fb_norms* norms = job.norms ? job.norms + i : nullptr;
    Tensor t = {p, o.rule, o.slots, {}, nullptr, scratch->sums()};
    if (o.trust || o.lr_address || p.counter) {
      FB_TRY(make_coefficients(context, o, p, kMeasuring, norms, &scratch->coefficients));
      t.from_device = &scratch->coefficients;
    } else {
      t.from_host = fb_make_coefficients(&o, p.step, false, nullptr);
    }
    const int64_t blocks = fb_ceil_div(p.count, kThreads);
    FB_TRY(
        for_groups<NothingShared>(context, blocks, [=](int64_t block, Item item, NothingShared&) {
          update_block<kMeasuring>(t, block, item);
        }));
    if (kMeasuring) FB_TRY(add_block_sums(context, t.sums, blocks, norms));
  }
  return FB_OK;
}

}  // namespace
}  // namespace fb

int64_t fb_backend_optimizer_scratch(const fb_parameter* parameters, int32_t count) {
  int64_t largest = 0;
  for (int32_t i = 0; i < count; i++) largest = fb_max(largest, parameters[i].count);
  return sizeof(fb::StepScratch) + fb_ceil_div(largest, fb::kThreads) * sizeof(sycl::float2);
}

fb_status fb_backend_optimizer_measure(const fb_context* context, const fb_optimizer_job* job) {
  return fb::run_optimizer<true>(context, *job);
}

fb_status fb_backend_optimizer_step(const fb_context* context, const fb_optimizer_job* job) {
  return fb::run_optimizer<false>(context, *job);
}
