// Large programs, a strip to each thread. Four threads share 128 columns, vector by vector in turn.
#include "gpu/layers/strips.cuh"

namespace fb::layers::interpreter {
namespace {

constexpr int kMostStripThreads = FB_MOST_ROW / kStripElements;
constexpr int kTeam = 4, kTeamColumns = kTeam * kStripElements;

struct Launch {
  Deal deal;
  int count, x;
  fb_instruction instructions[kMostStripInstructions];
};

__global__ __launch_bounds__(
    kMostStripThreads,
    kResidentStrips / kMostStripThreads) void run_strips(const FB_IN_PLACE Launch launch) {
  const Deal& deal = launch.deal;
  let_next_kernel_start();
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, row = thread / deal.row_threads;
  const int mine = thread - row * deal.row_threads;
  const StripPlace place(deal.shape, row, mine / kTeam * kTeamColumns + mine % kTeam * kVector,
                         kTeam * kVector, row < deal.rows);
  if (launch.x) prefetch_strip(launch.instructions + 1, launch.count - 1, place);
  await_inputs();
  Strip values;
  run_strip(launch.instructions, launch.count, place, deal.row_threads, deal.shape[3], values);
}

bool fits(const fb_program& program, const fb_instruction& now) {
  if (now.opcode >= FB_OP_SUM) return now.opcode != FB_OP_AMAX;
  if (now.opcode > FB_OP_MUL && now.opcode != FB_OP_STORE) return false;
  if (now.function && !fb_is_sigmoidal(now.function)) return false;
  if (now.place != FB_ARRAY)
    return now.place != FB_SLOT || now.index >= FB_MOST_SLOTS - kStripSlots;
  const fb_strided& array = now.array;
  return array.element <= FB_BFLOAT16 && has_short_offsets(program, array) &&
         (!array.strides[3] || is_in_vectors(array));
}

}  // namespace

bool fits_strips(const fb_program& program, const fb_instruction* code) {
  for (int i = 0; i < program.count; i++)
    if (!fits(program, code[i])) return false;
  return program.shape[3] % kVector == 0 && program.count <= kMostStripInstructions;
}

void fold_into_rows(fb_program& program, fb_instruction* code, int cols) {
  if (fb_program_rows(&program) > 1 || program.shape[3] % cols ||
      fb_takes_rows(code, program.count))
    return;
  program.shape[2] = program.shape[3] / cols, program.shape[3] = cols;
  for (int i = 0; i < program.count; i++)
    code[i].array.strides[2] = code[i].array.strides[3] * cols;
}

bool start_strips(const fb_context* context, const fb_program& program, const fb_instruction* code,
                  fb_status* status) {
  // Shorter rows would leave most of a team idle.
  if (program.shape[3] < kTeamColumns / 2 || !fits_strips(program, code)) return false;
  Launch launch = {};
  launch.count = program.count;
  for (int i = 0; i < program.count; i++) launch.instructions[i] = code[i];
  fb_program laid = program;
  fold_into_rows(laid, launch.instructions, kTeamColumns);
  const int cols = laid.shape[3];
  laid.shape[3] = int(fb_min(fb_round_up(cols, kTeamColumns), INT32_MAX));
  const bool takes_rows = fb_takes_rows(code, program.count);
  const unsigned block = block_for(laid, takes_rows, kStripElements);
  launch.deal = Deal(laid, takes_rows, kStripElements, block);
  launch.deal.shape[3] = cols;
  launch.x = !getenv("FB_X_NOPF");
  *status = start_early<run_strips>(context, launch.deal.blocks(block), block, 0, launch);
  return true;
}

}  // namespace fb::layers::interpreter
