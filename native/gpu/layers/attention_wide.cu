// The engine of attention_wide.cuh that runs on any GPU. A warp holds a position, two vectors of
// each row to a lane, and has several in flight.
#include "gpu/layers/attention_wide.cuh"

namespace fb::layers::attention {
namespace {

template <class T>
__global__ void append_wide(const FB_IN_PLACE fb_attention a) {
  let_next_kernel_start();
  const Line<T> line(a, blockIdx.y);
  await_inputs();
  append(a, line, blockIdx.y);
}

template <class T, bool kLatent>
struct WideMultiplyAdds {
  static constexpr int kHeads = kWideHeads, kParts = kWarps;
  static constexpr int kEach = kWidePieces / kLanes;  // vectors of a row to a lane
  static constexpr int kCount = 8 / sizeof(T);        // positions that a warp has in flight

  static FB_DEVICE void run(const fb_attention& a, const WideSpan<T>& span, int slots,
                            float* parts) {
    const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
    const int (&pieces)[2] = span.pieces;
    float q[kHeads][2][kEach][kVector];  // for the keys, and for the values
#pragma unroll
    for (int i = 0; i < kHeads * 2 * kEach; i++) {
      const int h = i / (2 * kEach), side = i / kEach % 2, piece = i % kEach * kLanes + lane;
      const bool exists = h < span.heads && (kLatent || !side) && piece < pieces[side];
      (exists ? head_of<T>(a.q, span.first_head + h)[side * pieces[0] + piece] : Stored<T>{})
          .widen(q[h][side][i % kEach]);
    }
    Part sums[kHeads][kEach];
#pragma unroll 1
    for (int first = span.begin + warp * kCount; first < span.end; first += kWarps * kCount) {
      Stored<T> rows[kCount][2][kEach];
      float scales[kCount][2];
      bool seen[kCount];
      // No load is used before the last is on its way.
      auto fetch = [&](auto load) {
#pragma unroll
        for (int u = 0; u < kCount; u++) {
          const int index = span.index_of(first + u);
#pragma unroll
          for (int i = 0; i < 2 * kEach; i++) {
            const int side = i / kEach, piece = i % kEach * kLanes + lane;
            Stored<T>& loaded = rows[u][side][i % kEach] = {};
            if (!(i % kEach)) scales[u][side] = 1;
            if (piece < pieces[side])
              load(loaded, scales[u][side], span.address_of(side, index), side, piece);
          }
          seen[u] = span.sees(first + u);
        }
      };
      if (span.is_quantized) {
        fetch([&](Stored<T>& to, float& scale, char* row, int side, int piece) {
          const Codes codes = *at<Codes>(row, piece);
          to.words[0].x = codes.words[0], to.words[0].y = codes.words[1];
          scale = span.scale_of(side, row);
        });
#pragma unroll
        for (int i = 0; i < kCount * 2 * kEach; i++) {
          Stored<T>& each = rows[i / (2 * kEach)][i / kEach % 2][i % kEach];
          each = Codes{{each.words[0].x, each.words[0].y}}.times<T>(1);
        }
      } else {
        fetch([&](Stored<T>& to, float&, char* row, int, int piece) {
          to = *at<Stored<T>>(row, piece);
        });
      }
      float scores[kCount][kHeads] = {}, wide[kVector];
#pragma unroll
      for (int u = 0; u < kCount; u++)
#pragma unroll
        for (int i = 0; i < (1 + kLatent) * kEach; i++) {
          rows[u][i / kEach][i % kEach].widen(wide, scales[u][i / kEach]);
#pragma unroll
          for (int e = 0; e < kHeads * kVector; e++)
            scores[u][e / kVector] +=
                q[e / kVector][i / kEach][i % kEach][e % kVector] * wide[e % kVector];
        }
#pragma unroll
      for (int h = 0; h < kHeads; h++) {
        float top = sums[h][0].largest, total = 0;
#pragma unroll
        for (int u = 0; u < kCount; u++) {
          const float dot = lanes_sum(scores[u][h]);
          scores[u][h] = seen[u] ? score_of(a, dot) : -INFINITY;
          if (span.has_bias && seen[u] && h < span.heads)
            scores[u][h] += bias_of(a, span.first_head + h, first + u);
          top = fmaxf(top, scores[u][h]);
        }
        const float kept = quick_exp2(sums[h][0].largest - top);
#pragma unroll
        for (int u = 0; u < kCount; u++) total += scores[u][h] = quick_exp2(scores[u][h] - top);
#pragma unroll
        for (Part& part : sums[h]) {
          part.largest = top, part.total = part.total * kept + total;
#pragma unroll
          for (float& sum : part.sums) sum *= kept;
        }
      }
#pragma unroll
      for (int i = 0; i < kCount * kEach; i++) {
        if (!seen[i / kEach]) continue;  // a hidden position may hold anything
        rows[i / kEach][!kLatent][i % kEach].widen(wide, scales[i / kEach][!kLatent]);
#pragma unroll
        for (int e = 0; e < kHeads * kVector; e++)
          sums[e / kVector][i % kEach].sums[e % kVector] +=
              scores[i / kEach][e / kVector] * wide[e % kVector];
      }
    }

    const int size = fb_output_size(&a), floats = part_floats(size);
#pragma unroll
    for (int i = 0; i < kHeads * kEach; i++)
      if (const int piece = i % kEach * kLanes + lane; piece * kVector < size && i / kEach < slots)
        sums[i / kEach][i % kEach].store(parts + (warp * slots + i / kEach) * floats, size, piece);
  }
};

}  // namespace

fb_status start_appending(const fb_context* context, const fb_attention& a) {
  return with_dtype(a.dtype, [&](auto element) {
    const dim3 grid(1, a.kv_heads, a.batch);
    return start_early<append_wide<decltype(element)>>(context, grid, 2 * kLanes, 0, a);
  });
}

fb_status start_wide(const fb_context* context, const fb_attention& a, const Geometry& g) {
  return with_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    return a.latent ? start_wide_with<T, WideMultiplyAdds<T, true>>(context, a, g)
                    : start_wide_with<T, WideMultiplyAdds<T, false>>(context, a, g);
  });
}

}  // namespace fb::layers::attention
