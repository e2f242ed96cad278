// The kernel table. A cost counts the work on each weight, in multiply-adds: an estimate from the
// kernels' instructions, which no measurement on a GPU has refined.
#include "common/int8.h"
#include "common/layers.h"
#include "xpu/product.hpp"

namespace fb {
namespace {

constexpr double kDecodeCost = 6;

// Slots that are likely to have rows: each active expert is guessed to waste half a slot.
double busy_slots(const fb_plan* plan, int tile_rows) {
  const int64_t likely = fb_ceil_div(plan->m, tile_rows) + plan->groups / 2;
  return double(fb_min(slot_count(plan, tile_rows), likely));
}

bool is_int8_layer(const fb_plan* plan) {
  return fb_is_llm_int8(plan->weight) && plan->product == FB_LINEAR && !plan->groups;
}

template <int kRows>
struct RowsModel {
  // With more rows than this to an expert, decoding once for a tile always wins.
  static bool supports(const fb_plan* plan) {
    return plan->product == FB_LINEAR && plan->m <= 8 * kRows * fb_max(plan->groups, 1);
  }
  static double cost(fb_plan* plan) { return busy_slots(plan, kRows) * (kDecodeCost + 2 * kRows); }
};

template <int kRows>
struct TilesModel {
  static bool supports(const fb_plan*) { return true; }
  // A multiply-add takes 5/4 reads of local memory in a tile of 16 rows, and 1/2 in one of 64.
  static double cost(fb_plan* plan) {
    constexpr double kReads = kRows / kOutputsEach + kSide;
    return busy_slots(plan, kRows) * (2 * kDecodeCost + kRows + kReads);
  }
};

// Every short batch gets this one, so that a row's result does not depend on the others.
struct Int8FewModel {
  static bool supports(const fb_plan* plan) {
    return is_int8_layer(plan) && plan->m <= FB_INT8_FEW_ROWS;
  }
  static double cost(fb_plan*) { return 0; }
};

struct Int8ManyModel {
  static bool supports(const fb_plan* plan) {
    return is_int8_layer(plan) && !plan->exact && plan->m > FB_INT8_FEW_ROWS &&
           plan->weight->cols && plan->weight->cols <= FB_INT8_LONGEST_SUM;
  }
  // Four products to an instruction.
  static double cost(fb_plan* plan) {
    plan->workspace_bytes = multiply_int8_workspace(plan);
    return TilesModel<64>::cost(plan) / 4;
  }
};

// Decoding once, for the caller's own matmul, which can use the GPU's matrix units. Rounding a
// scaled weight to 16 bits is only within the error bound when a sum has many terms.
struct DenseModel {
  static bool supports(const fb_plan* plan) {
    constexpr int kFewestTerms = 64;
    return plan->dtype != FB_FLOAT32 && !plan->exact && !plan->groups &&
           fb_plan_inputs(plan) >= kFewestTerms;
  }
  static double cost(fb_plan* plan) {
    constexpr double kMatrixUnitGain = 8, kMemoryCost = 40;
    return kDecodeCost + kMemoryCost + plan->m / kMatrixUnitGain;
  }
};

template <class Model>
constexpr fb_kernel table_row(const char* name, Launcher* launcher) {
  return {name, Model::supports, Model::cost, launcher};
}

const fb_kernel kKernels[] = {
    table_row<RowsModel<1>>("sub_group_rows_1", multiply_rows<1>),
    table_row<RowsModel<4>>("sub_group_rows_4", multiply_rows<4>),
    table_row<TilesModel<16>>("local_tiles_16", multiply_tiles<16>),
    table_row<TilesModel<64>>("local_tiles_64", multiply_tiles<64>),
    table_row<Int8FewModel>("int8_few", multiply_rows<4>),
    table_row<Int8ManyModel>("int8_many", multiply_int8),
    table_row<DenseModel>("decode_then_dense", nullptr),
    {},
};

}  // namespace
}  // namespace fb

const fb_kernel* const fb_kernel_sections[] = {fb::kKernels, nullptr};

bool fb_backend_rotates(const fb_kernel*) { return false; }

bool fb_backend_joins(const fb_kernel*, const fb_plan*) { return false; }

const fb_layer_kernels* fb_backend_layers(void) { return nullptr; }
