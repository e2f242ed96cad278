// The engine of attention.cuh that runs on any GPU, and the choice of an engine.
#include "gpu/layers/attention.cuh"

namespace fb::layers {
namespace {

using namespace attention;

// A team holds a position, and has an online softmax of its own for each head.
template <class T>
class MultiplyAdds {
 public:
  static constexpr int kHeads = 4;
  static constexpr bool kIsUsual = false;
  static constexpr int kSharedBytes = 0;

  FB_DEVICE MultiplyAdds(const Span<T>& span, int team)
      : team_(team),
        piece_(threadIdx.x % team),
        slot_(threadIdx.x / team),
        teams_(kThreads / team) {
    fetch(span, span.begin);
  }

  static FB_DEVICE Stored<T> query(const Stored<T>& q, float, int) { return q; }

  FB_DEVICE void run(const fb_attention& a, const Span<T>& span, const Fresh<T>& fresh, int heads,
                     float* parts) {
    float q[kHeads][kVector];
#pragma unroll
    for (int h = 0; h < kHeads; h++)
      (h < heads && piece_ < span.pieces[kKeys] ? Stored<T>(fresh[h][piece_]) : Stored<T>{})
          .widen(q[h]);
    for (int first = span.begin; first < span.end; first += kCount * teams_) {
      const Step now = next_;
      fetch(span, first + kCount * teams_);
      add(a, span, q, heads, first, now);
    }
    for (int mask = team_; mask < kLanes; mask *= 2)
#pragma unroll
      for (Part& part : parts_) {
        const float top = fmaxf(part.largest, shuffle_xor(part.largest, mask));
        const float kept = quick_exp2(part.largest - top);
        part.largest = top, part.total = part.total * kept + shuffle_xor(part.total * kept, mask);
#pragma unroll
        for (float& sum : part.sums) sum = sum * kept + shuffle_xor(sum * kept, mask);
      }
#pragma unroll
    for (int h = 0; h < kHeads; h++)
      if (h < heads && int(threadIdx.x % kLanes) < span.pieces[kKeys])
        parts_[h].store(parts + h * part_floats(a.head_size), a.head_size, piece_);
  }

 private:
  static constexpr int kCount = 8 / sizeof(T);  // positions that a team has in flight

  struct Step {
    Stored<T> keys[kCount], values[kCount];
    float scales[kCount][2];
    uint8_t seen[kCount];
  };

  FB_DEVICE void fetch(const Span<T>& span, int first) {
    span.is_plain() ? fetch<true>(span, first) : fetch<false>(span, first);
  }

  template <bool kPlain>
  FB_DEVICE void fetch(const Span<T>& span, int first) {
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      const int position = first + u * teams_ + slot_;
      const bool exists = position < span.end && piece_ < span.pieces[kKeys];
      auto load = [&](int side) {
        float& scale = next_.scales[u][side] = 1;
        return exists ? span.template load<kPlain>(side, position, piece_, scale) : Stored<T>{};
      };
      next_.keys[u] = load(kKeys), next_.values[u] = load(kValues);
      next_.seen[u] = span.sees(position);
    }
  }

  FB_DEVICE void add(const fb_attention& a, const Span<T>& span, const float (&q)[kHeads][kVector],
                     int heads, int first, const Step& step) {
    float scores[kHeads][kCount] = {}, wide[kVector];
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      step.keys[u].widen(wide);
#pragma unroll
      for (int i = 0; i < kHeads * kVector; i++)
        scores[i % kHeads][u] += q[i % kHeads][i / kHeads] * wide[i / kHeads];
    }
    for (int mask = team_ / 2; mask; mask /= 2)
#pragma unroll
      for (int i = 0; i < kHeads * kCount; i++)
        scores[i / kCount][i % kCount] += shuffle_xor(scores[i / kCount][i % kCount], mask);
#pragma unroll
    for (int h = 0; h < kHeads; h++) {
      Part& part = parts_[h];
      float top = part.largest;
#pragma unroll
      for (int u = 0; u < kCount; u++) {
        scores[h][u] = step.seen[u] ? score_of(a, scores[h][u] * step.scales[u][kKeys]) : -INFINITY;
        if (span.has_bias && step.seen[u] && h < heads)
          scores[h][u] += bias_of(a, span.first_head + h, first + u * teams_ + slot_);
        top = fmaxf(top, scores[h][u]);
      }
      const float kept = quick_exp2(part.largest - top);
      part.largest = top, part.total *= kept;
#pragma unroll
      for (float& sum : part.sums) sum *= kept;
#pragma unroll
      for (float& score : scores[h]) part.total += score = quick_exp2(score - top);
    }
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      if (!step.seen[u]) continue;  // a hidden position may hold anything
      step.values[u].widen(wide, step.scales[u][kValues]);
#pragma unroll
      for (int i = 0; i < kHeads * kVector; i++)
        parts_[i / kVector].sums[i % kVector] += scores[i / kVector][u] * wide[i % kVector];
    }
  }

  const int team_, piece_, slot_, teams_;
  Step next_;
  Part parts_[kHeads];
};

bool uses_tensor_cores([[maybe_unused]] const fb_context* context,
                       [[maybe_unused]] const fb_attention* a) {
#ifdef FB_HIP
  return false;
#else
  return a->dtype != FB_FLOAT32 && !a->exact && !(a->paged && a->quantized) &&
         device_of(context->target).code >= 80;
#endif
}

Geometry geometry_of(const fb_context* context, const fb_attention* a) {
  const bool is_fast = uses_tensor_cores(context, a);
  const int heads = fb_can_prepare(a) ? is_fast ? kMostHeads : MultiplyAdds<float>::kHeads
                    : is_fast         ? kSlicedHeads
                                      : kWideHeads;
  return {*a, heads, device_of(context->target).processors};
}

fb_status check_request(const fb_attention* a) {
  int64_t lengths = a->head_size | a->value_size | a->angle_stride | a->upper_angles;
  uintptr_t addresses = a->cos | a->sin | a->out;
  for (const fb_heads* heads : {&a->q, &a->k, &a->v}) {
    lengths |= heads->batch_stride | heads->head_stride;
    addresses |= heads->address | heads->weight;
  }
  return require_vectors("attend", lengths, addresses);
}

}  // namespace

fb_status attend_workspace(const fb_context* context, const fb_attention* a, int64_t* bytes) {
  FB_TRY(check_request(a));
  const Geometry g = geometry_of(context, a);
  const int64_t parts = g.splits == 1 ? 0 : g.units * g.splits * g.heads;
  *bytes = g.counter_bytes() + parts * part_floats(fb_output_size(a)) * sizeof(float);
  return FB_OK;
}

fb_status attend(const fb_context* context, const fb_attention* a) {
  FB_TRY(check_request(a));
  const Geometry geometry = geometry_of(context, a);
#ifndef FB_HIP
  if (uses_tensor_cores(context, a))
    return (fb_can_prepare(a) ? start_on_tensor_cores : start_sliced)(context, *a, geometry);
#endif
  if (!fb_can_prepare(a)) return start_wide(context, *a, geometry);
  return with_dtype(a->dtype, [&](auto element) {
    using T = decltype(element);
    return start_with<T, MultiplyAdds<T>>(context, *a, geometry);
  });
}

}  // namespace fb::layers
