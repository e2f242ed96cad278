// Runs the optimizers. A small kernel writes the list's table, with each tensor's coefficients, and
// `update` does the rest. The list travels as a kernel argument, so a step can be captured.
#include "gpu/device.cuh"
#include "gpu/optim/update.cuh"

namespace fb {
namespace {

// A kernel's arguments may fill 4 KB, or 32 KB with every driver that runs CUDA 13.
constexpr int kShortBatch = 36;
#if !defined(FB_HIP) && CUDART_VERSION >= 13000
constexpr int kLongBatch = 320;
#else
constexpr int kLongBatch = kShortBatch;
#endif
constexpr int kSumThreads = 256;

template <int kCapacity>
struct Batch {
  fb_parameter parameters[kCapacity];
  uint32_t first_tiles[kCapacity];
};

struct Pass {
  fb_optimizer optimizer;
  TensorList list;
  fb_norms* norms;
  bool measuring;
};
static_assert(sizeof(Pass) + sizeof(Batch<kShortBatch>) + sizeof(int64_t) <= 4096);

__device__ __noinline__ void describe(const fb_optimizer optimizer, const fb_parameter parameter,
                                      bool measuring, const fb_norms* norms, Tensor* tensor) {
  uintptr_t addresses = parameter.values | parameter.gradient;
  for (int slot = 0; slot < FB_SLOTS; slot++) addresses |= parameter.states[slot];
  *tensor = {
      parameter,
      fb_make_coefficients(&optimizer, fb_take_step(&parameter, measuring), measuring, norms),
      addresses % sizeof(uint4) == 0, fb_has_8bit_state(&parameter, optimizer.slots)};
}

// One thread to a block, as threads that read different arguments would take turns.
template <int kCapacity>
__global__ void write_table(const Pass pass, int first, const Batch<kCapacity> batch) {
  const int index = first + blockIdx.x;
  pass.list.first_tiles[index] = batch.first_tiles[blockIdx.x];
  describe(pass.optimizer, batch.parameters[blockIdx.x], pass.measuring, pass.norms + index,
           pass.list.tensors + index);
}

// A thread block adds up one tensor's tiles, in a fixed order.
__global__ __launch_bounds__(kSumThreads) void sum_tiles(const TensorList list, fb_norms* norms) {
  __shared__ fb_norms of_warp[kSumThreads / kLanes];
  const float2* sums = list.sums + list.first_tiles[blockIdx.x];
  const int64_t tiles = fb_ceil_div(list.tensors[blockIdx.x].parameter.count, kUpdateTile);
  fb_norms total = {0, 0};
#pragma unroll 4
  for (int64_t tile = threadIdx.x; tile < tiles; tile += kSumThreads)
    total.values += sums[tile].x, total.direction += sums[tile].y;
  total = {lanes_sum(total.values), lanes_sum(total.direction)};
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = total;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < kSumThreads / kLanes; warp++)
    total.values += of_warp[warp].values, total.direction += of_warp[warp].direction;
  norms[blockIdx.x] = total;
}

int64_t table_bytes(int32_t count) {
  return count * sizeof(Tensor) + fb_round_up(count * sizeof(uint32_t), sizeof(float2));
}

Pass make_pass(const fb_optimizer_job& job, bool measuring) {
  Tensor* tensors = static_cast<Tensor*>(job.scratch);
  float2* sums =
      reinterpret_cast<float2*>(static_cast<char*>(job.scratch) + table_bytes(job.count));
  const TensorList list = {tensors, reinterpret_cast<uint32_t*>(tensors + job.count), sums,
                           job.count, job.optimizer->slots};
  return {*job.optimizer, list, job.norms, measuring};
}

// Sends as many parameters as fit, from `first` on, and advances `first` and `tiles` past them.
template <int kCapacity>
fb_status send_batch(const fb_context* context, const Pass& pass, const fb_parameter* parameters,
                     int& first, int64_t& tiles) {
  Batch<kCapacity> batch = {};
  const int start = first, size = int(fb_min(kCapacity, pass.list.count - first));
  for (int i = 0; i < size; i++, first++) {
    batch.parameters[i] = parameters[first];
    batch.first_tiles[i] = uint32_t(tiles);
    tiles += fb_ceil_div(parameters[first].count, kUpdateTile);
  }
  return launch<write_table<kCapacity>>(context, size, 1, 0, pass, start, batch);
}

fb_status send_list(const fb_context* context, const Pass& pass, const fb_parameter* parameters,
                    int64_t& tiles) {
  for (int first = 0; first < pass.list.count;)
    FB_TRY(pass.list.count - first > kShortBatch
               ? send_batch<kLongBatch>(context, pass, parameters, first, tiles)
               : send_batch<kShortBatch>(context, pass, parameters, first, tiles));
  return FB_OK;
}

template <fb_rule kRule, int kAlways, int kOptional = 0, bool kMeasuring = false>
fb_status run(const fb_context* context, const Pass& pass, int64_t tiles) {
  if (!tiles) return FB_OK;
  return launch<update<Variant<kRule, kAlways, kOptional, kMeasuring>>>(
      context, unsigned(tiles), kUpdateThreads, 0, pass.list);
}

}  // namespace
}  // namespace fb

using namespace fb;

int64_t fb_backend_optimizer_scratch(const fb_parameter* parameters, int32_t count) {
  int64_t tiles = 0;
  for (int32_t i = 0; i < count; i++) tiles += fb_ceil_div(parameters[i].count, kUpdateTile);
  return table_bytes(count) + tiles * sizeof(float2);
}

fb_status fb_backend_optimizer_measure(const fb_context* context, const fb_optimizer_job* job) {
  const Pass pass = make_pass(*job, true);
  int64_t tiles = 0;
  FB_TRY(send_list(context, pass, job->parameters, tiles));
  FB_TRY((job->optimizer->rule == FB_ADAM
              ? run<FB_ADAM, FB_FIRST | FB_SECOND, FB_EXTRA, true>(context, pass, tiles)
              : run<FB_SGD, 0, FB_FIRST, true>(context, pass, tiles)));
  return launch<sum_tiles>(context, job->count, kSumThreads, 0, pass.list, job->norms);
}

fb_status fb_backend_optimizer_step(const fb_context* context, const fb_optimizer_job* job) {
  constexpr int kBoth = FB_FIRST | FB_SECOND, kAll = kBoth | FB_EXTRA;
  const Pass pass = make_pass(*job, false);
  const int slots = job->optimizer->slots;
  int64_t tiles = 0;
  FB_TRY(send_list(context, pass, job->parameters, tiles));
  switch (job->optimizer->rule) {
    case FB_ADAM:
      return slots == kBoth ? run<FB_ADAM, kBoth>(context, pass, tiles)
                            : run<FB_ADAM, kAll>(context, pass, tiles);
    case FB_ADEMAMIX:
      return run<FB_ADEMAMIX, kAll>(context, pass, tiles);
    case FB_LION:
      return run<FB_LION, FB_FIRST>(context, pass, tiles);
    case FB_SGD:
      return run<FB_SGD, 0, FB_FIRST>(context, pass, tiles);
    default:  // Adagrad is RMSprop with other coefficients
      return slots == FB_SECOND
                 ? run<FB_RMSPROP, FB_SECOND>(context, pass, tiles)
                 : run<FB_RMSPROP, FB_SECOND, FB_FIRST | FB_EXTRA>(context, pass, tiles);
  }
}
