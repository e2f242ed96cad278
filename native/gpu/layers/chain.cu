// The interpreter's hot programs as straight-line code: residual adds, norms and gates in 16 bits.
//
// A chain is a fixed sequence of steps, of which a program uses any. So every operand has registers
// of its own, all loads are in flight at once, and nothing is decoded: a program costs what a
// kernel written for it would.
#include "gpu/layers/interpreter.cuh"

namespace fb::layers::interpreter {
namespace {

constexpr int kSteps = 12;

FB_INLINE constexpr int opcode_of(int step) {
  constexpr int kOpcodes[kSteps] = {FB_OP_LOAD, FB_OP_NORM, FB_OP_MUL,   FB_OP_ADD,
                                    FB_OP_ADD,  FB_OP_MUL,  FB_OP_STORE, FB_OP_CENTER,
                                    FB_OP_NORM, FB_OP_MUL,  FB_OP_ADD,   FB_OP_STORE};
  return kOpcodes[step];
}
FB_INLINE constexpr bool has_operand(int step) { return opcode_of(step) < FB_OP_STORE; }
FB_INLINE constexpr bool has_function(int step) { return step == 0 || step == 2 || step == 5; }

struct Step {
  fb_strided array;  // without an address, the operand is the constant
  float constant;
  int function;
};

struct Chain {
  Deal deal;
  uint32_t used, rounded;  // a bit for each step
  Step steps[kSteps];
};

template <class T>
__global__ __launch_bounds__(kMostThreads) void run_chain(const FB_IN_PLACE Chain chain) {
  __shared__ float partial[3][kLanes];
  let_next_kernel_start();
  const Seat<kVector> seat(chain.deal, blockIdx.x);
  // Offsets fit, and take half the registers of addresses.
  int offsets[kSteps];
#pragma unroll
  for (int s = 0; s < kSteps; s++) {
    if (opcode_of(s) > FB_OP_STORE) continue;
    const fb_strided& array = chain.steps[s].array;
    offsets[s] = int(seat.offset(array));
    if (has_operand(s) && array.address && seat.count)
      prefetch_l2(at<T>(array.address, offsets[s]));
  }
  await_inputs();

  uint4 words[kSteps];
#pragma unroll
  for (int s = 0; s < kSteps; s++) {
    if (!has_operand(s)) continue;
    const fb_strided& array = chain.steps[s].array;
    words[s] = {};
    if (!array.address || !seat.count) continue;
    if (array.strides[3])
      words[s] = *at<const uint4>(at<T>(array.address, offsets[s]));
    else
      words[s].x = at<T>(array.address, offsets[s])->bits;
  }

  float a[kVector];
  const float inverse = __fdividef(1, chain.deal.shape[3]);
#pragma unroll
  for (int s = 0; s < kSteps; s++) {
    if (s && !(chain.used >> s & 1)) continue;
    const Step& step = chain.steps[s];
    const int opcode = opcode_of(s);
    if (has_operand(s)) {
      float b[kVector];
      if (!step.array.strides[3]) words[s].y = words[s].z = words[s].w = words[s].x *= 0x10001u;
      load_vector(reinterpret_cast<const T*>(&words[s]), b);
#pragma unroll
      for (float& value : b) value += step.constant;
      if (has_function(s) && step.function) apply_sigmoidal(step.function, b);
#pragma unroll
      for (int i = 0; i < kVector; i++)
        a[i] = opcode == FB_OP_LOAD ? b[i] : opcode == FB_OP_MUL ? a[i] * b[i] : a[i] + b[i];
    } else if (opcode == FB_OP_STORE) {
      if (seat.count) store_vector(at<T>(step.array.address, offsets[s]), a);
    } else {
      float sum = 0;
#pragma unroll
      for (float value : a) sum = opcode == FB_OP_NORM ? fmaf(value, value, sum) : sum + value;
      const float mean = inverse * over_row<true>(seat.count ? sum : 0, chain.deal.row_threads,
                                                  partial[s < 7 ? 0 : s - 6]);
      const float factor = rsqrtf(mean + step.constant);
#pragma unroll
      for (float& value : a) value = opcode == FB_OP_NORM ? value * factor : value - mean;
    }
    if (opcode != FB_OP_STORE && chain.rounded >> s & 1) round_vector<T>(a);
  }
}

bool fits(const fb_program& program, const fb_instruction& now, int step, int dtype) {
  const bool is_store = now.opcode == FB_OP_STORE;
  if (now.opcode != opcode_of(step) || (now.rounding && (now.rounding != dtype || is_store)))
    return false;
  if (now.opcode > FB_OP_STORE) return true;
  if (now.function && !(has_function(step) && fb_is_sigmoidal(now.function))) return false;
  if (now.place != FB_ARRAY) return now.place == FB_ZERO;
  const fb_strided& array = now.array;
  if (array.element != dtype || !has_short_offsets(program, array)) return false;
  return array.strides[3] ? is_in_vectors(array) : !is_store;
}

}  // namespace

bool start_chain(const fb_context* context, const fb_program& program, const fb_instruction* code,
                 fb_status* status) {
  const int dtype = code->array.element;
  if (code->opcode != FB_OP_LOAD || program.shape[3] % kVector ||
      (dtype != FB_FLOAT16 && dtype != FB_BFLOAT16))
    return false;
  Chain chain = {};
  int step = 0;
  for (const fb_instruction* now = code; now < code + program.count; now++, step++) {
    while (step < kSteps && !fits(program, *now, step, dtype)) step++;
    if (step == kSteps) return false;
    chain.steps[step] = {now->place == FB_ARRAY ? now->array : fb_strided{}, now->constant,
                         now->function};
    chain.used |= 1u << step, chain.rounded |= uint32_t(now->rounding != 0) << step;
  }
  if (!(chain.used & 1)) return false;
  const bool takes_rows = fb_takes_rows(code, program.count);
  const unsigned block = block_for(program, takes_rows, kVector);
  chain.deal = Deal(program, takes_rows, kVector, block);
  *status = with_16bit_dtype(fb_dtype(dtype), [&](auto element) {
    return start_early<run_chain<decltype(element)>>(context, chain.deal.blocks(block), block, 0,
                                                     chain);
  });
  return true;
}

}  // namespace fb::layers::interpreter
