// GEMM of 8-bit operands: what the mma and wgmma kernels share.
//
// Both operands are rows of codes along K. The kernels walk them in steps of 128 bytes, held in
// shared memory with the 128-byte swizzle. A sum meets the factors of its row and of its output
// once, at the end. Only FP8 in blocks has factors for each span of K, and so a second set of sums.
//
// LLM.int8's outlier columns follow as more steps, of 16-bit operands: x's own values, and the
// weight's codes, which both 16-bit types hold exactly. Those are gathered into panels beforehand.
// Their number is known only on the device, so the panels have a fixed size, and the kernel itself
// gathers any steps that did not fit.
#pragma once

#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/ptx.cuh"
#include "gpu/tiling.cuh"

namespace fb::gemm8 {

constexpr int kAccess = 16;  // bytes in the widest one, to which rows of codes are aligned
constexpr int kStepBytes = 128;
constexpr int kStepAccesses = kStepBytes / kAccess;
constexpr int kStepWords = kStepBytes / 4;
constexpr int kGatherRows = kStepAccesses;  // one turn of the swizzle
constexpr int kOutputs = 128;

struct E4m3 {};  // as an element type

// Where the `access`-th 16 bytes of a tile's row lie.
FB_DEVICE int swizzled(int row, int access) {
  return row * kStepBytes + (access ^ row % kStepAccesses) * kAccess;
}

// A kernel `follows` if the launch before is of the same call, and writes nothing that it reads.
// That one has waited for all earlier work, so the two run side by side.
struct Turn {
  bool follows;

  FB_DEVICE explicit Turn(bool follows) : follows(follows) {
    if (!follows) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  // The next kernel waits only for this one.
  FB_DEVICE void end() const {
    if (follows && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  }
};

// What a code of the weight stands for: (experts, bands, spans), times a gain.
struct WeightFactors {
  const void* scales;
  fb_dtype dtype;
  int band_outputs, bands;
  float gain;
};

// For a weight of nibbles, which the kernel rounds to E4M3 itself. A cell is a bfloat16 scale, and
// above it an offset, for 32 << shift columns. They lie as (steps, rows, cells of a step), so that
// a tile's are one copy. The steps are padded with zeros to an even number, and a tile may overrun.
struct Cells {
  uint32_t* words;
  int rows, shift;

  FB_DEVICE uint32_t* at(int step, int row) const {
    return words + ((int64_t(step) * rows + row) << (2 - shift));
  }
};

// LoRA's second product, which is one more step of 16-bit operands: y += scale * thin @ factor.
struct Adapter {
  const void *thin, *factor;  // (m, rank) in y's dtype, and (rank, outputs)
  fb_dtype dtype;
  int rank, rank_stride, output_stride;
  float scale;
};

struct Gemm {
  Product p;
  fb_activations type = FB_INT8_ACTIVATIONS;
  const int8_t *x_codes = nullptr, *w_codes = nullptr;  // (m, depth), (experts * outputs, depth)
  int depth = 0;
  int spans = 1, span_shift = 0;     // from a step to its span
  const float* x_factors = nullptr;  // (spans, m); null for plain int32 sums
  WeightFactors w = {};
  Cells cells = {};
  Adapter adapter = {};  // only for wgmma, and with neither experts nor outliers

  const int* outliers = nullptr;  // their count, then the columns in order
  int8_t *x_panel = nullptr, *w_panel = nullptr;
  int panel_steps = 0;

  FB_DEVICE int steps() const { return (depth + kStepBytes - 1) / kStepBytes; }

  // Rows that no expert takes get 0, whatever they hold.
  FB_DEVICE float x_factor(const Slot& slot, int row, int span = 0) const {
    const bool exists = x_factors && row < slot.count && slot.expert >= 0;
    return exists ? x_factors[span * p.m + slot.first + row] : 0.0f;
  }

  // Where an output's factors start. Outputs past the end repeat the last.
  FB_DEVICE int64_t factors_of(const Slot& slot, int output) const {
    int band = min(output, int(p.outputs) - 1);
    if (w.band_outputs > 1) band /= w.band_outputs;
    return (int64_t(max(slot.expert, 0)) * w.bands + band) * spans;
  }

  FB_DEVICE float w_factor(int64_t index) const {
    return load_any(w.scales, w.dtype, index) * w.gain;
  }

  // What an output's finished sums are multiplied by, and what is then added.
  FB_DEVICE float2 output_terms(const Slot& slot, int output) const {
    if (!x_factors || slot.expert < 0 || output >= p.outputs) return {};
    return {spans > 1 ? 1.0f : w_factor(factors_of(slot, output)), p.bias_at(output)};
  }

  FB_DEVICE int outlier_count() const { return outliers ? outliers[0] : 0; }

  // A float32 outlier takes two bfloat16 places: its leading bits, and the rest.
  FB_DEVICE int outlier_steps(int count) const {
    const int per_step = p.dtype == FB_FLOAT32 ? kStepWords : 2 * kStepWords;
    return (count + per_step - 1) / per_step;
  }

  // Word `word`, two 16-bit places, of kGatherRows rows of an outlier operand: the weight's if
  // `of_weight`, else x's. Rows past the end repeat the last. All the loads are in flight together.
  FB_DEVICE void outlier_words(uint32_t (&words)[kGatherRows], bool of_weight, int first_row,
                               int word, int count) const {
    const bool split = p.dtype == FB_FLOAT32;
    const int first = split ? word : 2 * word, second = split ? word : first + 1;
    for (uint32_t& each : words) each = 0;
    if (first >= count) return;
    const int low = outliers[1 + first], high = outliers[1 + min(second, count - 1)];
    const uint32_t present = second < count ? ~0u : 0xffffu;
    if (of_weight) {
      int8_t lows[kGatherRows], highs[kGatherRows];
#pragma unroll
      for (int i = 0; i < kGatherRows; i++) {
        const int8_t* row = w_codes + fb_min(first_row + i, p.outputs - 1) * depth;
        lows[i] = row[low], highs[i] = row[high];
      }
#pragma unroll
      for (int i = 0; i < kGatherRows; i++)
        words[i] = present & (p.dtype == FB_FLOAT16 ? floats_to_halves(lows[i], highs[i])
                                                    : floats_to_bfloats(lows[i], highs[i]));
      return;
    }
#pragma unroll
    for (int i = 0; i < kGatherRows; i++) {  // a float32 is read as its two halves
      const int64_t start = fb_min(first_row + i, p.m - 1) * p.inputs;
      const uint16_t* row = static_cast<const uint16_t*>(p.x) + (start << split);
      words[i] = present & (row[low << split] | uint32_t(row[(high << split) + split]) << 16);
    }
    if (!split) return;
#pragma unroll
    for (uint32_t& each : words) {
      const float value = __uint_as_float(each), leading = __uint_as_float(each & 0xffff0000u);
      each = floats_to_bfloats(leading, value == leading ? 0.0f : value - leading);
    }
  }

  // Fills a stage, x's tile then the weight's, with an outlier step that is not in the panels.
  FB_DEVICE void gather_step(uint8_t* stage, int top, int tile_m, int left, int tile_n, int step,
                             int count, int thread, int threads) const {
    const int word = thread % kStepWords;
#pragma unroll 1
    for (int r = thread / kStepWords * kGatherRows; r < tile_m + tile_n;
         r += threads / kStepWords * kGatherRows) {
      uint32_t words[kGatherRows];
      outlier_words(words, r >= tile_m, r >= tile_m ? left + r - tile_m : top + r,
                    step * kStepWords + word, count);
#pragma unroll
      for (int i = 0; i < kGatherRows; i++)
        *reinterpret_cast<uint32_t*>(stage + r * kStepBytes + swizzled(i, word / 4) +
                                     word % 4 * 4) = words[i];
    }
  }
};

// A sum as the tensor cores leave it for codes of type T.
template <class T>
FB_DEVICE float sum_as_float(uint32_t bits) {
  return std::is_same_v<T, int8_t> ? float(int32_t(bits)) : __uint_as_float(bits);
}

// Lists the marked columns, fills the panels, and takes those columns out of x's codes.
fb_status set_outliers_apart(const fb_context* context, const Gemm& g, const uint8_t* marks);

// Whether the code that runs on the current GPU has mma of E4M3.
bool has_fp8_mma();
fb_status multiply_by_mma(const fb_context* context, const fb_plan* plan, const Gemm& g);
// Tiles have 128 or 256 rows, and only 128 with several spans.
fb_status multiply_by_wgmma(const fb_context* context, const fb_plan* plan, const Gemm& g,
                            int tile_rows, bool follows);

}  // namespace fb::gemm8
