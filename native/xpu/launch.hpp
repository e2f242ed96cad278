// Three ways to spread `count` tasks over a device: one to a work-item, to a sub-group, or to a
// work-group. The grid is bounded and strides over the tasks, so any 64-bit count will do.
#pragma once

#include "xpu/device.hpp"

#define FB_DEVICE inline __attribute__((always_inline))

namespace fb {

using Item = sycl::nd_item<1>;

constexpr int kSubGroups = kThreads / kLanes;

inline sycl::nd_range<1> grid_for(int64_t groups) {
  constexpr int64_t kMostGroups = 1 << 16;
  return {size_t(fb_min(groups, kMostGroups)) * kThreads, kThreads};
}

FB_DEVICE int lane_of(const sycl::sub_group& lanes) { return lanes.get_local_linear_id(); }

template <class Task>
fb_status run_once(const fb_context* context, Task task) {
  return submit(context, "launching a kernel",
                [&](sycl::handler& handler) { handler.single_task(task); });
}

// Calls task(index).
template <class Task>
fb_status for_items(const fb_context* context, int64_t count, Task task) {
  if (!count) return FB_OK;
  return submit(context, "launching a kernel", [&](sycl::handler& handler) {
    handler.parallel_for(grid_for(fb_ceil_div(count, kThreads)), [=](Item item) {
      for (int64_t i = item.get_global_id(0); i < count; i += item.get_global_range(0)) task(i);
    });
  });
}

// All lanes of a sub-group call task(index, sub_group) together.
template <class Task>
fb_status for_sub_groups(const fb_context* context, int64_t count, Task task) {
  if (!count) return FB_OK;
  return submit(context, "launching a kernel", [&](sycl::handler& handler) {
    handler.parallel_for(
        grid_for(fb_ceil_div(count, kSubGroups)),
        [=](Item item) [[sycl::reqd_sub_group_size(kLanes)]] {
          const sycl::sub_group lanes = item.get_sub_group();
          for (int64_t i = item.get_group(0) * kSubGroups + lanes.get_group_linear_id(); i < count;
               i += item.get_group_range(0) * kSubGroups)
            task(i, lanes);
        });
  });
}

struct NothingShared {};

// All items of a work-group call task(index, item, local) together, sharing one `Local`.
template <class Local, class Task>
fb_status for_groups(const fb_context* context, int64_t count, Task task) {
  if (!count) return FB_OK;
  return submit(context, "launching a kernel", [&](sycl::handler& handler) {
    const sycl::local_accessor<Local> local(1, handler);
    handler.parallel_for(grid_for(count), [=](Item item) [[sycl::reqd_sub_group_size(kLanes)]] {
      for (int64_t i = item.get_group(0); i < count; i += item.get_group_range(0)) {
        task(i, item, local[0]);
        sycl::group_barrier(item.get_group());
      }
    });
  });
}

// Writes a host value to the device. It travels as a kernel's argument, so the host's copy may go.
template <class T>
fb_status send(const fb_context* context, const T& value, T* address) {
  static_assert(sizeof value <= 1536, "a kernel's arguments may fill 2 KB");
  return run_once(context, [=] { *address = value; });
}

}  // namespace fb
