// The interpreter for large programs, such as those of a backward pass, whose time is that of their
// instructions unless each is cheap. So the host checks layouts and picks each operand's load, and
// a thread has two vectors, one in each half of its row.
#include "gpu/layers/idioms.cuh"

namespace fb::layers::interpreter {
namespace {

constexpr int kWidth = 2 * kVector, kThreads = kMostThreads / 2;

// The first three are the fb_dtypes.
enum Source : uint8_t {
  kBytes = FB_BFLOAT16 + 1,
  kEvens,
  kOdds,
  kBroadcast,
  kConstant,
  kSlot,
  kAccumulator
};

struct Step {
  uintptr_t address;
  int strides[FB_AXES];  // in bytes
  float constant;
  uint8_t opcode, source, function, rounding;
  int index;  // of the slot, or the fb_dtype of what is broadcast
  int half;   // bytes from the first vector to the second
};

struct Code {
  Deal deal;
  int count;
  uint32_t used;    // a bit for each step of the usual sequence
  uint64_t firsts;  // a bit for the first load of each array
  Step steps[FB_MOST_INSTRUCTIONS];
};
static_assert(sizeof(Code) <= 4096);

struct alignas(16) Values {
  float halves[2][kVector];

  FB_DEVICE float (&all()) [kWidth] { return *at<float[kWidth]>(halves); }

  template <class T>
  FB_DEVICE void load(const char* from, int half) {
    load_vector(at<const T>(from), halves[0]), load_vector(at<const T>(from + half), halves[1]);
  }

  template <class T>
  FB_DEVICE void store(char* to, int half) const {
    store_vector(at<T>(to), halves[0]), store_vector(at<T>(to + half), halves[1]);
  }

  FB_DEVICE void fill(float value) {
#pragma unroll
    for (float& each : all()) each = value;
  }
};

FB_DEVICE void fetch(const Step& step, int source, const char* from, Values& b) {
  switch (source) {
    case FB_BFLOAT16:
      return b.load<BFloat>(from, step.half);
    case FB_FLOAT16:
      return b.load<Half>(from, step.half);
    case FB_FLOAT32:
      return b.load<float>(from, step.half);
    case kEvens:
    case kOdds:
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint4 four = *at<const uint4>(from + i / 2 * step.half, i % 2);
        const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int w = 0; w < 4; w++)
          b.all()[4 * i + w] =
              __uint_as_float(source == kOdds ? words[w] & 0xffff0000u : words[w] << 16);
      }
      return;
    case kBroadcast:
      return b.fill(load_any(from, fb_dtype(step.index), 0));
    default:
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const uint64_t bytes = *at<const uint64_t>(from + side * step.half);
#pragma unroll
        for (int i = 0; i < kVector; i++) b.halves[side][i] = uint8_t(bytes >> 8 * i);
      }
  }
}

// Norms, residuals, modulation and RoPE are all this sequence, with some steps left out. It has a
// kernel of straight-line code, for operands in bfloat16 and float32.
constexpr int kUsualSteps = 11, kUsualSines = 8;  // the cosines follow
FB_INLINE constexpr int usual_opcode(int step) {
  constexpr int kOpcodes[kUsualSteps] = {FB_OP_LOAD,   FB_OP_MUL,  FB_OP_ADD,  FB_OP_STORE,
                                         FB_OP_CENTER, FB_OP_NORM, FB_OP_MUL,  FB_OP_ADD,
                                         FB_OP_MUL,    FB_OP_MUL,  FB_OP_STORE};
  return kOpcodes[step];
}

template <bool kIsUsual>
__global__ __launch_bounds__(kThreads, 2) void run_large(const FB_IN_PLACE Code code) {
  __shared__ float partial[2][kLanes];
  let_next_kernel_start();
  const Seat<kVector> seat(code.deal, blockIdx.x);
  int index[FB_AXES];  // a thread with no elements reads the first, and counts for nothing
#pragma unroll
  for (int axis = 0; axis < FB_AXES; axis++) index[axis] = seat.count ? seat.index[axis] : 0;
  auto place = [&](const Step& step) {
    uint32_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < FB_AXES; axis++) offset += uint32_t(index[axis]) * step.strides[axis];
    return at<char>(step.address, offset);
  };
  await_inputs();
  // Straight-line code is a quarter faster without this.
#pragma unroll 1
  for (uint64_t left = kIsUsual ? 0 : code.firsts; left; left &= left - 1) {
    const Step& step = code.steps[__ffsll(static_cast<long long>(left)) - 1];
    prefetch_l2(place(step)), prefetch_l2(place(step) + step.half);
  }

  Values slots[kIsUsual ? 1 : FB_MOST_SLOTS], a = {};
  int reductions = 0;
  constexpr int kUnroll = kIsUsual ? kUsualSteps : 1;
#pragma unroll kUnroll
  for (int i = 0; i < (kIsUsual ? kUsualSteps : code.count); i++) {
    const Step& step = code.steps[i];
    if (kIsUsual && (i == kUsualSines + 1 || !(code.used >> i & 1))) continue;
    const int opcode = kIsUsual ? usual_opcode(i) : step.opcode;
    const int function = !kIsUsual ? step.function : i == kUsualSines ? kSines : FB_IDENTITY;
    const int source = !kIsUsual || step.source == FB_FLOAT32 ? step.source : FB_BFLOAT16;
    if (opcode == FB_OP_TURN) {
      turn_pairs(a.all());
    } else if (opcode >= FB_OP_SUM) {
      reduce(opcode, step.constant, code.deal.row_threads, 2 * code.deal.shape[3],
             seat.count ? kWidth : 0, a.all(), partial[reductions++ % 2]);
    } else if (function == kNormSlope) {
      Values x;
      fetch(step, source, place(step), x);
      through_norm(a.all(), x.all(), step.constant, seat.count, code.deal.row_threads,
                   2 * code.deal.shape[3], partial[reductions % 2], partial[1 - reductions % 2]);
    } else if (function == kSines) {
      Values sines, cosines, turned = a;
      fetch(step, source, place(step), sines);
      fetch((&step)[1], kIsUsual ? source : (&step)[1].source, place((&step)[1]), cosines);
      turn_pairs(turned.all());
#pragma unroll
      for (int e = 0; e < kWidth; e++)
        a.all()[e] =
            FB_ADD(FB_MUL(a.all()[e], cosines.all()[e]), FB_MUL(turned.all()[e], sines.all()[e]));
      i += !kIsUsual;
    } else if (opcode != FB_OP_STORE) {
      Values b;
      if (source < kConstant)
        fetch(step, source, place(step), b);
      else if (source == kSlot)
        b = slots[step.index];
      else if (source == kConstant)
        b.fill(step.constant);
      else
        b = a;
      if (step.constant != 0 && source != kConstant)
#pragma unroll
        for (float& value : b.all()) value += step.constant;
      if (function == FB_RSQRT)
#pragma unroll
        for (float& value : b.all()) value = rsqrtf(value);
      else if (function == kSiluSlope)
        apply_silu_slope(b.all());
      else if (function)
        apply_sigmoidal(function, b.all());
      combine(opcode, a.all(), b.all());
    } else if (source == kSlot) {
      slots[step.index] = a;
    } else if (seat.count) {
      if (source == FB_BFLOAT16) a.store<BFloat>(place(step), step.half);
      if (source == FB_FLOAT16) a.store<Half>(place(step), step.half);
      if (source == FB_FLOAT32) a.store<float>(place(step), step.half);
      if (source == kBroadcast && !index[3])
        store_any(place(step), fb_dtype(step.index), 0, a.halves[0][0]);
    }
    const int rounding = (&step)[function == kSines].rounding;
    if (rounding == FB_BFLOAT16)
      round_vector<BFloat>(a.all());
    else if (!kIsUsual && rounding == FB_FLOAT16)
      round_vector<Half>(a.all());
  }
}

bool set_array(const fb_program& program, const fb_strided& array, Step& step) {
  const int bytes = fb_element_bytes(array.element);
  double extent = 0;
  for (int axis = 0; axis < FB_AXES; axis++) {
    if (array.strides[axis] < 0) return false;
    extent += 1.0 * bytes * array.strides[axis] * (program.shape[axis] - 1);
    step.strides[axis] = int(uint32_t(array.strides[axis]) * bytes);
  }
  if (extent > UINT32_MAX || 1.0 * bytes * program.shape[3] > INT32_MAX) return false;
  step.address = array.address, step.half = program.shape[3] / 2 * step.strides[3];
  if (!array.strides[3])
    return step.source = kBroadcast, (step.index = array.element) <= FB_BFLOAT16;
  const bool has_whole_rows =
      (array.strides[0] | array.strides[1] | array.strides[2]) % kVector == 0;
  if (array.strides[3] == 2 && array.element == FB_BFLOAT16 && step.opcode != FB_OP_STORE) {
    step.source = array.address & 2 ? kOdds : kEvens, step.address &= ~uintptr_t(2);
    return step.address % 16 == 0 && has_whole_rows;
  }
  step.source = uint8_t(array.element == FB_BYTE ? int(kBytes) : array.element);
  return (array.element <= FB_BFLOAT16 || array.element == FB_BYTE) && array.strides[3] == 1 &&
         array.address % 16 == 0 && has_whole_rows;
}

// Leaves out work that changes no result.
void simplify(Code& code) {
  for (int i = 0; i < code.count; i++) {
    Step& step = code.steps[i];
    int exponent;
    if (step.opcode == FB_OP_DIV && step.source == kConstant && !step.function &&
        frexpf(step.constant, &exponent) == 0.5f && abs(exponent) < 100)
      step.opcode = FB_OP_MUL, step.constant = 1 / step.constant;
    const Step *store = &step + 1, *next = &step + 2;
    if (i + 1 < code.count && store->opcode == FB_OP_STORE && store->source == step.rounding &&
        (i + 2 == code.count || (next->opcode == FB_OP_LOAD && next->source != kAccumulator)))
      step.rounding = FB_FLOAT32;
    bool is_first = step.opcode < FB_OP_STORE && step.source < kConstant;
    for (int earlier = 0; earlier < i; earlier++)
      is_first &= code.steps[earlier].address != step.address;
    code.firsts |= uint64_t(is_first) << i;
  }
}

// Moves each step to its place in the usual sequence, if all have one.
bool make_usual(Code& code) {
  Code usual = {};
  usual.deal = code.deal;
  for (int i = 0, to = 0; i < code.count; i++, to++) {
    const Step& step = code.steps[i];
    const bool is_sines = step.function == kSines, is_cosines = to == kUsualSines + 1;
    while (to < kUsualSteps && !is_cosines &&
           (usual_opcode(to) != step.opcode || is_sines != (to == kUsualSines) ||
            to == kUsualSines + 1))
      to++;
    if (to == kUsualSteps || (step.function && !is_sines) || step.rounding == FB_FLOAT16 ||
        (step.opcode <= FB_OP_STORE && step.source != FB_BFLOAT16 && step.source != FB_FLOAT32) ||
        (is_cosines && step.source != code.steps[i - 1].source))
      return false;
    usual.steps[to] = step, usual.used |= 1u << to;
  }
  return code = usual, true;
}

}  // namespace

bool start_large(const fb_context* context, const fb_program& program, const fb_instruction* given,
                 fb_status* status) {
  if (program.shape[3] % kWidth) return false;
  Code code = {};
  const Idioms folded(program, given);
  for (const fb_instruction* now = folded.code; now < folded.code + folded.count; now++) {
    Step& step = code.steps[code.count++];
    step.opcode = now->opcode, step.function = now->function, step.rounding = now->rounding;
    step.constant = now->constant, step.index = now->index;
    step.source = now->place == FB_ZERO ? kConstant : now->place == FB_SLOT ? kSlot : kAccumulator;
    if (now->opcode == FB_OP_GATHER ||
        (now->function > FB_GELU_TANH && now->function != FB_RSQRT && now->function < kSiluSlope) ||
        (now->place == FB_ARRAY && !set_array(program, now->array, step)))
      return false;
  }
  simplify(code);
  fb_program half = program;
  half.shape[3] /= 2;
  const bool takes_rows = fb_takes_rows(given, program.count);
  const unsigned block = block_for(half, takes_rows, kVector);
  code.deal = Deal(half, takes_rows, kVector, block);
  const auto start =
      make_usual(code) ? start_early<run_large<true>, Code> : start_early<run_large<false>, Code>;
  *status = start(context, code.deal.blocks(block), block, 0, code);
  return true;
}

}  // namespace fb::layers::interpreter
