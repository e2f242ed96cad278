// The Hadamard transforms around trellis codes: a work-group for each of the shared tasks.
#include "common/hadamard.h"

#include "xpu/elements.hpp"

#define FB_TEAM FB_DEVICE

namespace fb {
namespace {

struct fb_team {
  static constexpr int width = 64, height = kThreads / width;
  Item item;
  int x, y;
};

FB_DEVICE fb_team team_of(Item item) {
  const int id = int(item.get_local_id(0));
  return {item, id % fb_team::width, id / fb_team::width};
}

FB_DEVICE void fb_team_sync(const fb_team* team) { sycl::group_barrier(team->item.get_group()); }

FB_DEVICE float fb_team_load(const void* array, fb_dtype dtype, int64_t index) {
  return load(array, dtype, index);
}

FB_DEVICE void fb_team_store(void* array, fb_dtype dtype, int64_t index, float value) {
  store(array, dtype, index, value);
}

#include "common/hadamard_tasks.h"

template <int kRoom>
struct Buffers {
  fb_float_word values[kRoom], spare[kRoom];
};

}  // namespace
}  // namespace fb

fb_status fb_backend_hadamard(const fb_context* context, const fb_hadamard_job* rotation) {
  using Local = fb::Buffers<FB_ROTATION_STRETCH>;
  const fb_hadamard_job job = *rotation;
  return fb::for_groups<Local>(
      context, fb_rotation_tasks(&job), [=](int64_t task, fb::Item item, Local& local) {
        const fb::fb_team team = fb::team_of(item);
        fb::fb_rotate_stretch(&team, &job, task, local.values, local.spare);
      });
}

fb_status fb_backend_decode_rotated(const fb_context* context, const fb_rotated_rows* rows) {
  constexpr int kRoom = FB_ROTATED_AT_ONCE / 2;  // some devices have only 32 KB of local memory
  using Local = fb::Buffers<kRoom>;
  const fb_rotated_rows job = *rows;
  return fb::for_groups<Local>(
      context, fb_strip_tasks(&job, kRoom), [=](int64_t task, fb::Item item, Local& local) {
        const fb::fb_team team = fb::team_of(item);
        fb::fb_decode_strip(&team, &job, task, kRoom, local.values, local.spare);
      });
}

fb_status fb_backend_search_trellis(const fb_context*, const fb_format*, float*, int64_t, uint32_t*,
                                    void*, int64_t) {
  return fb_fail(FB_UNSUPPORTED, "the SYCL library does not write trellis codes");
}
