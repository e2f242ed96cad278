// The interpreter for any program. Each program of a launch has a run of the blocks.
//
// The programs are the kernel's argument, so a launch needs no memory and a graph holds them. An
// instruction would wait for its own load, so all operands are first asked into L1 together.
#include "gpu/layers/interpreter.cuh"

namespace fb::layers {
namespace {

using namespace interpreter;

struct Launch {
  struct Program {
    Deal deal;
    uint32_t first_block;
    int16_t begin, end;  // of its instructions
  } programs[FB_MOST_PROGRAMS];
  int count;
  fb_instruction instructions[FB_MOST_INSTRUCTIONS];
};
static_assert(sizeof(Launch) <= 4096);

// Out of line, since most are long and few are hot.
__device__ __noinline__ float apply_rare(int function, float x) { return fb_apply(function, x); }

template <int kWidth>
FB_DEVICE void apply(int function, float (&values)[kWidth], int count) {
  if (fb_is_sigmoidal(function)) return apply_sigmoidal(function, values);
#pragma unroll
  for (int i = 0; i < kWidth; i++)
    if (i < count) values[i] = apply_rare(function, values[i]);
}

template <class Bits, int kWidth, class Convert>
FB_DEVICE void load_each(uintptr_t address, const int64_t (&offsets)[kWidth], int count,
                         float (&values)[kWidth], Convert convert) {
  Bits bits[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; i++) bits[i] = i < count ? at<Bits>(address)[offsets[i]] : Bits{};
#pragma unroll
  for (int i = 0; i < kWidth; i++) values[i] = convert(bits[i]);
}

FB_DEVICE bool is_vector(const fb_strided& array, int64_t offset, int count) {
  return count == kVector && array.strides[3] == 1 && array.element <= FB_BFLOAT16 &&
         (array.address + offset * fb_element_bytes(array.element)) % 16 == 0;
}

// A gather's rows are in `values` at first.
template <int kWidth>
FB_DEVICE void load(const fb_instruction& now, int64_t offset, int count, float (&values)[kWidth]) {
  const fb_strided& array = now.array;
  const bool gathers = now.opcode == FB_OP_GATHER;
  if constexpr (kWidth == kVector)
    if (!gathers && is_vector(array, offset, count))
      return load_any_vector(array.address, fb_dtype(array.element), offset, values);
  int64_t offsets[kWidth];
  uint32_t missing = 0;
#pragma unroll
  for (int i = 0; i < kWidth; i++) {
    offsets[i] = offset + int64_t(i) * array.strides[3];
    if (!gathers) continue;
    const float row = values[i] < 0 ? values[i] + now.index : values[i];
    if (row >= 0 && row < now.index)
      offsets[i] += int64_t(int(row)) * now.table_stride;
    else
      missing |= 1u << i;
  }
  const int element = array.element;
  if (element == FB_INT64)
    load_each<int64_t>(array.address, offsets, count, values, [](int64_t x) { return float(x); });
  else if (element == FB_BYTE)
    load_each<uint8_t>(array.address, offsets, count, values, [](uint8_t x) { return float(x); });
  else if (fb_element_bytes(element) == 4)
    load_each<int>(array.address, offsets, count, values,
                   [=](int x) { return element == FB_INT32 ? float(x) : __int_as_float(x); });
  else
    load_each<uint16_t>(array.address, offsets, count, values, [=](uint16_t x) {
      return element == FB_FLOAT16 ? to_float(Half{x}) : to_float(BFloat{x});
    });
#pragma unroll
  for (int i = 0; i < kWidth; i++)
    if (missing >> i & 1) values[i] = NAN;
}

template <int kWidth>
FB_DEVICE void store(const fb_strided& array, int64_t offset, int count,
                     const float (&values)[kWidth]) {
  const fb_dtype dtype = fb_dtype(array.element);
  if constexpr (kWidth == kVector)
    if (is_vector(array, offset, count))
      return store_any_vector(array.address, dtype, offset, values);
#pragma unroll
  for (int i = 0; i < kWidth; i++)
    if (i < count)
      store_any(at<char>(array.address), dtype, offset + int64_t(i) * array.strides[3], values[i]);
}

template <int kWidth>
struct alignas(kWidth > 1 ? 16 : 4) Elements {
  float values[kWidth];
};

template <int kWidth>
FB_DEVICE void copy(const float (&from)[kWidth], float (&to)[kWidth]) {
#pragma unroll
  for (int i = 0; i < kWidth; i++) to[i] = from[i];
}

template <int kWidth>
__global__ __launch_bounds__(kMostThreads) void run_programs(const FB_IN_PLACE Launch launch) {
  __shared__ float partial[2][kLanes];
  let_next_kernel_start();
  int which = 0;
  while (which + 1 < launch.count && blockIdx.x >= launch.programs[which + 1].first_block) which++;
  const Launch::Program& program = launch.programs[which];
  const Seat<kWidth> seat(program.deal, blockIdx.x - program.first_block);
  auto for_operands = [&](auto ask) {
#pragma unroll 1
    for (int i = program.begin; seat.count && i < program.end; i++) {
      const fb_instruction& now = launch.instructions[i];
      if (now.place == FB_ARRAY && now.opcode < FB_OP_STORE)
        ask(at<char>(now.array.address,
                     seat.offset(now.array) * fb_element_bytes(now.array.element)));
    }
  };
  for_operands([](const void* address) { prefetch_l2(address); });
  await_inputs();
  for_operands([](const void* address) { prefetch_l1(address); });

  Elements<kWidth> slots[FB_MOST_SLOTS];
  float a[kWidth] = {};
  int reductions = 0;
#pragma unroll 1
  for (int i = program.begin; i < program.end; i++) {
    const fb_instruction& now = launch.instructions[i];
    if (now.opcode == FB_OP_TURN) {
      turn_pairs(a);
    } else if (now.opcode >= FB_OP_SUM) {
      reduce(now.opcode, now.constant, program.deal.row_threads, program.deal.shape[3], seat.count,
             a, partial[reductions++ % 2]);
    } else if (now.opcode == FB_OP_STORE) {
      if (now.place == FB_SLOT)
        copy(a, slots[now.index].values);
      else if (now.array.strides[3] || !seat.index[3])
        store(now.array, seat.offset(now.array), seat.count, a);
    } else {
      float b[kWidth];
#pragma unroll
      for (int e = 0; e < kWidth; e++) b[e] = now.place == FB_ZERO ? 0 : a[e];
      if (now.place == FB_ARRAY) load(now, seat.offset(now.array), seat.count, b);
      if (now.place == FB_SLOT) copy(slots[now.index].values, b);
      if (now.opcode != FB_OP_GATHER) {
#pragma unroll
        for (float& value : b) value += now.constant;
        if (now.function) apply(now.function, b, seat.count);
      }
      combine(now.opcode, a, b);
    }
    if (now.rounding == FB_FLOAT16) round_vector<Half>(a);
    if (now.rounding == FB_BFLOAT16) round_vector<BFloat>(a);
  }
}

}  // namespace

fb_status interpret(const fb_context* context, const fb_programs* all) {
  // Below this, a launch is all latency: one of its own costs a chain more than interpreting does,
  // and a thread is done sooner with one element than with eight.
  constexpr int64_t kLarge = 1 << 16;
  // From here on, threads of two vectors fill the GPU.
  constexpr int64_t kHuge = 1 << 21;
  Launch launch = {};
  const fb_program* left[FB_MOST_PROGRAMS];
  bool takes_rows[FB_MOST_PROGRAMS];
  int width = 1;
  for (int p = 0, first = 0; p < all->count; first += all->programs[p++].count) {
    const fb_program& program = all->programs[p];
    const fb_instruction* code = all->instructions + first;
    const int64_t elements = fb_program_rows(&program) * program.shape[3];
    const bool is_large = elements >= kLarge;
    fb_status status = FB_OK;
    if ((elements >= kHuge && start_large(context, program, code, &status)) ||
        ((all->count == 1 || is_large) && start_chain(context, program, code, &status)) ||
        (elements >= kHuge / 4 && start_large(context, program, code, &status))) {
      FB_TRY(status);
      continue;
    }
    for (int i = 0; i < program.count; i++) launch.instructions[first + i] = code[i];
    left[launch.count] = &program, takes_rows[launch.count] = fb_takes_rows(code, program.count);
    if (is_large || (takes_rows[launch.count] && program.shape[3] > kMostThreads)) width = kVector;
    launch.programs[launch.count].begin = int16_t(first);
    launch.programs[launch.count++].end = int16_t(first + program.count);
  }
  unsigned block = 0, blocks = 0;
  for (int p = 0; p < launch.count; p++)
    block = unsigned(fb_max(block, block_for(*left[p], takes_rows[p], width)));
  for (int p = 0; p < launch.count; p++) {
    launch.programs[p].deal = Deal(*left[p], takes_rows[p], width, block);
    launch.programs[p].first_block = blocks;
    blocks += launch.programs[p].deal.blocks(block);
  }
  if (!launch.count) return FB_OK;
  return width == 1 ? start_early<run_programs<1>>(context, blocks, block, 0, launch)
                    : start_early<run_programs<kVector>>(context, blocks, block, 0, launch);
}

}  // namespace fb::layers
