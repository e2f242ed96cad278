// The gate before a product of one row, within the few-row kernel, which spares a launch.
//
// Each warp makes the 256 columns of x that it is about to need, while it waits for weights. A norm
// would hold up the whole block instead, and gains nothing by that.
#pragma once

#include "gpu/kernels.cuh"
#include "gpu/layers/interpreter.cuh"

namespace fb::mma_rows {

// x = function(argument) * factor
struct Gate {
  const uint4 *argument, *factor;  // the factor may be null
  int function;
  bool keeps_x;
};

// It has no argument unless the programs are just that, in the plan's dtype, and leave x apart.
inline Gate gate_of(const fb_plan* plan, const fb_programs& programs, const void* x) {
  const fb_program& program = programs.programs[0];
  const fb_instruction* code = programs.instructions;
  const int last = program.count - 1;
  if (programs.count != 1 || last < 1 || last > 2 || fb_program_rows(&program) != 1 ||
      program.shape[3] != plan->weight->cols)
    return {};
  Gate gate = {};
  for (int i = 0; i <= last; i++) {
    const fb_instruction& now = code[i];
    const int opcode = i == last ? FB_OP_STORE : i ? FB_OP_MUL : FB_OP_LOAD;
    const uint4* array = reinterpret_cast<const uint4*>(now.array.address);
    if (now.opcode != opcode || now.place != FB_ARRAY || now.constant != 0 ||
        now.array.element != plan->dtype || !layers::interpreter::is_in_vectors(now.array) ||
        (array == x) != (i == last) ||
        (now.rounding && (i + 1 < last || now.rounding != plan->dtype)))
      return {};
    if (i == last) break;
    if (!now.function)
      gate.factor = array;
    else if (gate.argument || !fb_is_sigmoidal(now.function))
      return {};
    else
      gate.argument = array, gate.function = now.function;
  }
  return gate;
}

// A lane's vector of a gate's operands, from one step of its warp to the next.
template <class T>
class GateOperands {
 public:
  FB_DEVICE void fetch(const Gate& gate, int unit, int units) {
    if (place(unit) >= units * kVectors) return;
    argument_ = gate.argument[place(unit)];
    if (gate.factor) factor_ = gate.factor[place(unit)];
  }

  // Gives the warp's columns from `unit` on, in the block's `shared` vectors, and fetches those
  // from `later`. The first block stores x, if it is kept.
  FB_DEVICE const uint4* apply(const Gate& gate, uint4* shared, const void* x, int unit, int later,
                               int units) {
    float values[layers::kVector], factors[layers::kVector];
    load_vector(reinterpret_cast<const T*>(&argument_), values);
    load_vector(reinterpret_cast<const T*>(&factor_), factors);
    fetch(gate, later, units);
    layers::interpreter::apply_sigmoidal(gate.function, values);
#pragma unroll
    for (int i = 0; i < layers::kVector; i++) values[i] *= gate.factor ? factors[i] : 1;
    store_vector(reinterpret_cast<T*>(shared + threadIdx.x), values);
    if (gate.keeps_x && !blockIdx.x && place(unit) < units * kVectors)
      store_vector(layers::at<T>(uintptr_t(x), place(unit) * layers::kVector), values);
    __syncwarp();
    return shared + threadIdx.x / kLanes * kLanes;
  }

 private:
  static constexpr int kVectors = kUnit / layers::kVector;

  static FB_DEVICE int place(int unit) { return unit * kVectors + threadIdx.x % kLanes; }

  uint4 argument_ = {}, factor_ = {};
};

}  // namespace fb::mma_rows
