// The interpreter for any program. Each program of a launch has a run of the blocks.
//
// The programs are the kernel's argument, so a launch needs no memory and a graph holds them. A
// small one takes as long as a thread's instructions and its waits for loads. So the first few
// arrays are loaded together into slots, and what a step needs most is one word.
#include "gpu/layers/interpreter.cuh"

namespace fb::layers {
namespace {

using namespace interpreter;

constexpr int kEarly = 6;  // arrays

struct alignas(8) Step {
  uint32_t opcode : 8, place : 4, slot : 4, function : 8, rounding : 8;
  float constant;
};

struct Operand {
  fb_strided array;
  int32_t rows, table_stride;  // of a gather
};

struct Launch {
  struct Program {
    Deal deal;
    uint32_t first_block;
    uint8_t begin, end;                  // of its steps
    uint8_t early_count, early[kEarly];  // the steps whose arrays go to the slots after its own
  } programs[FB_MOST_PROGRAMS];
  int count;
  Step steps[FB_MOST_INSTRUCTIONS];
  Operand operands[FB_MOST_INSTRUCTIONS];
};
static_assert(sizeof(Launch) <= 4096 && FB_MOST_SLOTS + kEarly <= 16);

// Out of line, since most are long and few are hot.
__device__ __noinline__ float apply_rare(int function, float x) { return fb_apply(function, x); }

template <int kWidth>
FB_DEVICE void apply(int function, float (&values)[kWidth], int count) {
  if (fb_is_sigmoidal(function)) return apply_sigmoidal(function, values);
  if (function == FB_EXP) {
#pragma unroll
    for (float& value : values) value = expf(value);
    return;
  }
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
FB_DEVICE void load(const Operand& now, bool gathers, int64_t offset, int count,
                    float (&values)[kWidth]) {
  const fb_strided& array = now.array;
  if constexpr (kWidth == kVector)
    if (!gathers && is_vector(array, offset, count))
      return load_any_vector(array.address, fb_dtype(array.element), offset, values);
  int64_t offsets[kWidth];
  uint32_t missing = 0;
#pragma unroll
  for (int i = 0; i < kWidth; i++) {
    offsets[i] = offset + int64_t(i) * array.strides[3];
    if (!gathers) continue;
    const float row = values[i] < 0 ? values[i] + now.rows : values[i];
    if (row >= 0 && row < now.rows)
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

// Floats between their load and their use: a whole vector, or else one that stands for all.
template <int kWidth>
struct Early {
  uint4 words[kWidth == 1 ? 1 : 2];

  FB_DEVICE void fetch(const fb_strided& array, const char* from) {
    const bool is_wide = array.element == FB_FLOAT32;
    if (kWidth > 1 && array.strides[3]) {
      words[0] = *at<const uint4>(from);
      if (is_wide) words[kWidth > 1] = *at<const uint4>(from, 1);
    } else {
      words[0].x = is_wide ? *at<const uint32_t>(from) : *at<const uint16_t>(from);
    }
  }

  FB_DEVICE void widen(const fb_strided& array, float (&values)[kWidth]) const {
    if constexpr (kWidth > 1)
      if (array.strides[3])
        return load_any_vector(uintptr_t(words), fb_dtype(array.element), 0, values);
    const uint32_t bits = words[0].x;
    const float one = array.element == FB_FLOAT16
                          ? half_to_float(bits)
                          : __uint_as_float(array.element == FB_FLOAT32 ? bits : bits << 16);
#pragma unroll
    for (float& value : values) value = one;
  }
};

template <int kWidth>
__global__ __launch_bounds__(kMostThreads) void run_programs(const FB_IN_PLACE Launch launch) {
  __shared__ float partial[2][kLanes];
  let_next_kernel_start();
  int which = 0;
  while (which + 1 < launch.count && blockIdx.x >= launch.programs[which + 1].first_block) which++;
  const Launch::Program& program = launch.programs[which];
  const Seat<kWidth> seat(program.deal, blockIdx.x - program.first_block);
  constexpr int kAtOnce = kWidth == 1 ? kEarly : kEarly / 2;  // for which there are registers
  const int early_count = seat.count ? program.early_count : 0;
  auto array_of = [&](int early) -> const fb_strided& {
    return launch.operands[program.early[early]].array;
  };
  const char* places[kEarly];
#pragma unroll
  for (int i = 0; i < kEarly; i++) {
    if (i >= early_count) break;
    const fb_strided& array = array_of(i);
    places[i] = at<char>(array.address, seat.offset(array) * (array.element == FB_FLOAT32 ? 4 : 2));
    prefetch_l2(places[i]);
  }
  Step next = launch.steps[program.begin];
  await_inputs();

  Elements<kWidth> slots[FB_MOST_SLOTS + kEarly];
#pragma unroll
  for (int first = 0; first < kEarly; first += kAtOnce) {
    Early<kWidth> early[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; i++)
      if (first + i < early_count) early[i].fetch(array_of(first + i), places[first + i]);
#pragma unroll
    for (int i = 0; i < kAtOnce; i++)
      if (first + i < early_count)
        early[i].widen(array_of(first + i), slots[FB_MOST_SLOTS + first + i].values);
  }

  float a[kWidth] = {};
  int reductions = 0;
#pragma unroll 1
  for (int i = program.begin; i < program.end; i++) {
    const Step now = next;
    const Operand& operand = launch.operands[i];
    next = launch.steps[(i + 1) % FB_MOST_INSTRUCTIONS];
    if (now.opcode < FB_OP_STORE || now.opcode == FB_OP_GATHER) {
      float b[kWidth];
#pragma unroll
      for (int e = 0; e < kWidth; e++) b[e] = now.place == FB_ZERO ? 0 : a[e];
      if (now.place == FB_SLOT) copy(slots[now.slot].values, b);
      if (now.place == FB_ARRAY)
        load(operand, now.opcode == FB_OP_GATHER, seat.offset(operand.array), seat.count, b);
#pragma unroll
      for (float& value : b) value += now.constant;
      if (now.function) apply(now.function, b, seat.count);
      if (now.opcode == FB_OP_MUL)
        combine(FB_OP_MUL, a, b);
      else if (now.opcode == FB_OP_ADD)
        combine(FB_OP_ADD, a, b);
      else if (now.opcode == FB_OP_LOAD)
        combine(FB_OP_LOAD, a, b);
      else
        combine(now.opcode, a, b);
    } else if (now.opcode == FB_OP_STORE) {
      if (now.place == FB_SLOT)
        copy(a, slots[now.slot].values);
      else if (operand.array.strides[3] || !seat.index[3])
        store(operand.array, seat.offset(operand.array), seat.count, a);
    } else if (now.opcode == FB_OP_TURN) {
      turn_pairs(a);
    } else {
      reduce(now.opcode, now.constant, program.deal.row_threads, program.deal.shape[3], seat.count,
             a, partial[reductions++ % 2]);
    }
    if (now.rounding == FB_BFLOAT16) round_vector<BFloat>(a);
    if (now.rounding == FB_FLOAT16) round_vector<Half>(a);
  }
}

bool is_same(const fb_strided& a, const fb_strided& b) {
  return a.address == b.address && a.element == b.element &&
         !memcmp(a.strides, b.strides, sizeof a.strides);
}

// Fills a program's steps and operands, from its instructions.
void translate(const fb_program& given, const fb_instruction* code, int width,
               Launch::Program& program, Launch& launch) {
  for (int i = program.begin; i < program.end; i++) {
    const fb_instruction& now = code[i - program.begin];
    const fb_strided& array = now.array;
    Step& step = launch.steps[i];
    step = {now.opcode,   now.place,    uint32_t(now.index) % FB_MOST_SLOTS,
            now.function, now.rounding, now.constant};
    if (now.opcode == FB_OP_GATHER) step.function = FB_IDENTITY, step.constant = -0.0f;
    launch.operands[i] = {array, now.index, now.table_stride};
    const bool is_whole =
        width == 1 || !array.strides[3] || (is_in_vectors(array) && given.shape[3] % kVector == 0);
    if (now.place != FB_ARRAY || now.opcode >= FB_OP_STORE || array.element > FB_BFLOAT16 ||
        !is_whole)
      continue;
    int slot = 0;
    while (slot < program.early_count &&
           !is_same(launch.operands[program.early[slot]].array, array))
      slot++;
    if (slot == kEarly) continue;
    if (slot == program.early_count) program.early[program.early_count++] = uint8_t(i);
    step.place = FB_SLOT, step.slot = FB_MOST_SLOTS + slot;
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
    left[launch.count] = &program, takes_rows[launch.count] = fb_takes_rows(code, program.count);
    if (is_large || (takes_rows[launch.count] && program.shape[3] > kMostThreads)) width = kVector;
    launch.programs[launch.count].begin = uint8_t(first);
    launch.programs[launch.count++].end = uint8_t(first + program.count);
  }
  unsigned block = 0, blocks = 0;
  for (int p = 0; p < launch.count; p++)
    block = unsigned(fb_max(block, block_for(*left[p], takes_rows[p], width)));
  for (int p = 0; p < launch.count; p++) {
    launch.programs[p].deal = Deal(*left[p], takes_rows[p], width, block);
    launch.programs[p].first_block = blocks;
    translate(*left[p], all->instructions + launch.programs[p].begin, width, launch.programs[p],
              launch);
    blocks += launch.programs[p].deal.blocks(block);
  }
  if (!launch.count) return FB_OK;
  return width == 1 ? start_early<run_programs<1>>(context, blocks, block, 0, launch)
                    : start_early<run_programs<kVector>>(context, blocks, block, 0, launch);
}

}  // namespace fb::layers
