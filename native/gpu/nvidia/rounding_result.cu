// The prologue of rounding_x.cu for an x that programs are about to compute, such as a norm or a
// gate. They run in its registers, so x itself need never reach memory.
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

using namespace layers::interpreter;

// Each program makes a range of x's columns, as the pieces of a concatenation do, for whole warps.
struct Sources {
  static constexpr int kMost = 4;
  struct {
    uint32_t shape[FB_AXES];
    int left, begin, count;  // its first column, and its instructions
  } programs[kMost];
  int count;
  fb_instruction instructions[kMostStripInstructions];
};

__global__ __launch_bounds__(kMostRowThreads, kResidentStrips / kMostRowThreads) void run_and_round(
    const FB_IN_PLACE Sources sources, const Rounding r, bool follows) {
  const Turn turn(follows);
  const int col = threadIdx.x * kStrip, first = piece_column(r, col, 0);
  int which = 0;
  while (which + 1 < sources.count && col >= sources.programs[which + 1].left) which++;
  const auto& program = sources.programs[shuffle(which, 0)];  // shows that all lanes agree
  const StripPlace place(program.shape, blockIdx.x, first - program.left,
                         piece_column(r, col, 1) - first);
  const fb_instruction* code = sources.instructions + program.begin;
  Strip values;
  run_strip(code, program.count, place, blockDim.x, program.shape[3], values);
  keep_pieces(values, place.count);
  if (r.rotated) rotate(values);
  const Scale scale = agree_on_scale(r, blockIdx.x, col, largest_of(values), 0);
  store_codes(r, values, scale.multiplier, blockIdx.x, col);
  turn.end();
}

// Whether the store fills some columns of x's rows, in their order.
bool fills_columns(const fb_program& program, const fb_instruction& store, const Product& p) {
  int64_t stride = p.inputs;
  for (int axis = FB_AXES - 2; axis >= 0; stride *= program.shape[axis--])
    if (program.shape[axis] > 1 && store.array.strides[axis] != stride) return false;
  return store.opcode == FB_OP_STORE && store.place == FB_ARRAY && store.array.strides[3] == 1 &&
         store.array.element == p.dtype && !store.rounding && fb_program_rows(&program) == p.m;
}

bool find_sources(const Product& p, const Result& result, Sources& sources) {
  const fb_programs& all = *result.programs;
  // A row is computed once, since a program may store where it has loaded.
  if (all.count > Sources::kMost || !p.inputs || p.inputs > kMostRowThreads * kStrip) return false;
  int left = 0, begin = 0;
  for (sources.count = 0; sources.count < all.count; sources.count++) {
    fb_program program = all.programs[sources.count];
    if (begin + program.count > kMostStripInstructions) return false;
    fb_instruction* code = sources.instructions + begin;
    for (int i = 0; i < program.count; i++) code[i] = all.instructions[begin + i];
    fold_into_rows(program, code, int(p.inputs));
    fb_instruction& store = code[program.count - 1];
    const uintptr_t start = reinterpret_cast<uintptr_t>(p.x) + left * fb_dtype_bytes(p.dtype);
    if (!fits_strips(program, code) || !fills_columns(program, store, p) ||
        store.array.address != start || left % (kLanes * kStrip) ||
        (all.count > 1 && fb_takes_rows(code, program.count)))
      return false;
    store.rounding = uint8_t(p.dtype);
    if (!result.keeps_x) store.array.address = 0;
    auto& source = sources.programs[sources.count];
    for (int axis = 0; axis < FB_AXES; axis++) source.shape[axis] = program.shape[axis];
    source.left = left, source.begin = begin, source.count = program.count;
    left += program.shape[3], begin += program.count;
  }
  return left == p.inputs;
}

}  // namespace

bool can_round_result(const Product& p, const Result& result) {
  Sources sources;
  return find_sources(p, result, sources);
}

fb_status round_result(const fb_context* context, const Product& p, const Result& result,
                       const Rounding& r, bool follows) {
  Sources sources;
  find_sources(p, result, sources);
  return launch_overlapped<run_and_round>(context, unsigned(r.rows), row_threads(r), 0, 1, sources,
                                          r, follows);
}

}  // namespace fb::gemm8
