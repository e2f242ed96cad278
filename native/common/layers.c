/* Entry points of a transformer's layers. */
#include "common/layers.h"

#include "common/checks.h"

/* A GPU's grid has no more along y, which is where a decode step's kernels put their sequences. */
enum { MOST_SEQUENCES = 65535 };

#define RETURN_FROM_KERNEL(name, ...)                                                           \
  const fb_layer_kernels* kernels = fb_backend_layers();                                        \
  if (!kernels || !kernels->name) return fb_fail(FB_UNSUPPORTED, "this library has no " #name); \
  FB_RETURN_ON_TARGET(target, stream, kernels->name(context, __VA_ARGS__))

static fb_status check_rows(fb_dtype dtype, int64_t rows, int64_t cols, int64_t most_rows) {
  FB_REQUIRE(rows > 0 && cols > 0, "a layer cannot have shape (%lld, %lld)", (long long)rows,
             (long long)cols);
  if (rows > most_rows || cols > 1 << 27)
    return fb_fail(FB_UNSUPPORTED, "shape (%lld, %lld) is too large for a layer's kernels",
                   (long long)rows, (long long)cols);
  return fb_check_dtype(dtype);
}

static fb_status check_matrix(fb_dtype dtype, int64_t rows, int64_t cols) {
  return check_rows(dtype, rows, cols, MOST_SEQUENCES);
}

fb_status fb_add_norm(const fb_norm* n, int32_t target, uintptr_t stream) {
  FB_REQUIRE(n && n->residual && n->weight && n->out && (n->total || !n->change),
             "add_norm: an array is missing");
  FB_TRY(check_rows(n->dtype, n->rows, n->cols, INT32_MAX));
  FB_TRY(fb_check_dtype(n->inner_dtype));
  RETURN_FROM_KERNEL(add_norm, n);
}

fb_status fb_norm_backward(const fb_norm_gradient* n, int32_t target, uintptr_t stream) {
  FB_REQUIRE(n && n->total && n->weight && n->of_out && n->gradient,
             "norm_backward: an array is missing");
  FB_TRY(check_rows(n->dtype, n->rows, n->cols, INT32_MAX));
  FB_TRY(fb_check_dtype(n->inner_dtype));
  RETURN_FROM_KERNEL(norm_backward, n);
}

static fb_status check_gate(const fb_gate* gate) {
  FB_REQUIRE(gate && gate->gate && gate->up && gate->out, "swiglu: an array is missing");
  FB_REQUIRE(gate->stride >= gate->cols, "swiglu: the rows overlap");
  return check_rows(gate->dtype, gate->rows, gate->cols, INT32_MAX);
}

fb_status fb_swiglu(const fb_gate* gate, int32_t target, uintptr_t stream) {
  FB_TRY(check_gate(gate));
  RETURN_FROM_KERNEL(swiglu, gate);
}

fb_status fb_swiglu_backward(const fb_gate* gate, int32_t target, uintptr_t stream) {
  FB_TRY(check_gate(gate));
  FB_REQUIRE(gate->of_gate && gate->of_up, "swiglu_backward: a gradient is missing");
  RETURN_FROM_KERNEL(swiglu_backward, gate);
}

fb_status fb_rotate(const fb_rotation* r, int32_t target, uintptr_t stream) {
  FB_REQUIRE(r && r->x && r->out && r->cos && r->sin, "rotate: an array is missing");
  FB_REQUIRE(r->angles > 0 && r->head_size > 0, "rotate: no angles");
  if (r->head_size > FB_MOST_HEAD_SIZE || r->head_size % 2)
    return fb_fail(FB_UNSUPPORTED, "rotate: the head size is %d but must be even and at most %d",
                   r->head_size, FB_MOST_HEAD_SIZE);
  FB_TRY(check_rows(r->dtype, r->tokens, (int64_t)r->heads * r->head_size, INT32_MAX));
  FB_TRY(fb_check_dtype(r->angle_dtype));
  RETURN_FROM_KERNEL(rotate, r);
}

static fb_status check_heads(const fb_attention* a) {
  FB_REQUIRE(a && a->kv_heads > 0 && a->heads % a->kv_heads == 0 && a->window >= 0,
             "attend: the heads do not form whole groups, or the window is negative");
  FB_TRY(check_matrix(a->dtype, a->batch, a->head_size));
  FB_TRY(check_matrix(a->dtype, a->heads, a->head_size));
  if (a->head_size > FB_MOST_HEAD_SIZE || a->head_size % 2)
    return fb_fail(FB_UNSUPPORTED, "attend: the head size is %d but must be even and at most %d",
                   a->head_size, FB_MOST_HEAD_SIZE);
  return FB_OK;
}

fb_status fb_attend_workspace(const fb_attention* a, int32_t target, int64_t* bytes) {
  const uintptr_t stream = 0;
  FB_TRY(check_heads(a));
  RETURN_FROM_KERNEL(attend_workspace, a, bytes);
}

fb_status fb_attend(const fb_attention* a, int32_t target, uintptr_t stream) {
  FB_TRY(check_heads(a));
  FB_REQUIRE(a->q && a->k && a->v && a->cache && a->out && a->workspace && !a->cos == !a->sin &&
                 !a->q_norm == !a->k_norm,
             "attend: an array is missing");
  RETURN_FROM_KERNEL(attend, a);
}

fb_status fb_multiply_dense(const fb_dense* dense, int32_t target, uintptr_t stream) {
  FB_REQUIRE(dense && dense->count > 0 && dense->count <= 1 + FB_MOST_SIBLINGS,
             "multiply_dense: there must be 1 to %d products", 1 + FB_MOST_SIBLINGS);
  FB_TRY(fb_check_dtype(dense->weight_dtype));
  for (int i = 0; i < dense->count; i++) {
    const fb_dense_product* p = &dense->products[i];
    FB_REQUIRE(p->x && p->weight && p->y, "multiply_dense: an array is missing");
    FB_TRY(check_matrix(dense->x_dtype, dense->m, p->k));
    FB_TRY(check_matrix(dense->y_dtype, dense->m, p->n));
  }
  RETURN_FROM_KERNEL(multiply_dense, dense);
}

static fb_status check_adapters(const fb_adapters* group) {
  enum { MOST_ROWS = 1 << 21 };
  FB_REQUIRE(group && group->count > 0 && group->count <= 1 + FB_MOST_SIBLINGS,
             "adapt: there must be 1 to %d adapters", 1 + FB_MOST_SIBLINGS);
  FB_TRY(check_rows(group->weight_dtype, group->m, group->inputs, MOST_ROWS));
  for (int i = 0; i < group->count; i++) {
    const fb_adapter* each = &group->adapters[i];
    FB_TRY(check_rows(group->dtype, group->m, each->outputs, MOST_ROWS));
    if (each->rank < 0 || each->rank > FB_MOST_RANK)
      return fb_fail(FB_UNSUPPORTED, "adapt: the rank is %d, but the limit is %d", each->rank,
                     FB_MOST_RANK);
  }
  return FB_OK;
}

static fb_status check_adapter_arrays(const fb_adapters* group, bool backward) {
  FB_TRY(check_adapters(group));
  bool whole = group->x && group->workspace;
  for (int i = 0; i < group->count; i++) {
    const fb_adapter* each = &group->adapters[i];
    whole &= each->y && (!backward || each->of_x);
    whole &= !each->rank || (each->a && each->b && (!backward || (each->of_a && each->of_b)));
  }
  FB_REQUIRE(whole, "adapt: an array is missing");
  return FB_OK;
}

fb_status fb_adapt_workspace(const fb_adapters* adapters, int32_t target, int64_t* bytes) {
  const uintptr_t stream = 0;
  FB_TRY(check_adapters(adapters));
  RETURN_FROM_KERNEL(adapt_workspace, adapters, bytes);
}

fb_status fb_adapt(const fb_adapters* adapters, int32_t target, uintptr_t stream) {
  FB_TRY(check_adapter_arrays(adapters, false));
  RETURN_FROM_KERNEL(adapt, adapters);
}

fb_status fb_adapt_backward(const fb_adapters* adapters, int32_t target, uintptr_t stream) {
  FB_TRY(check_adapter_arrays(adapters, true));
  RETURN_FROM_KERNEL(adapt_backward, adapters);
}

static fb_status check_routing(const fb_routing* r) {
  FB_REQUIRE(r && r->logits && r->x && r->choices && r->places && r->shares && r->offsets &&
                 r->sorted && r->out,
             "routing: an array is missing");
  FB_REQUIRE(r->top > 0 && r->top <= r->experts, "routing: the top %d of %d experts", r->top,
             r->experts);
  if (r->experts > FB_MOST_EXPERTS)
    return fb_fail(FB_UNSUPPORTED, "routing: %d experts, but the limit is %d", r->experts,
                   FB_MOST_EXPERTS);
  return check_matrix(r->dtype, (int64_t)r->tokens * r->top, r->cols);
}

fb_status fb_route(const fb_routing* routing, int32_t target, uintptr_t stream) {
  FB_TRY(check_routing(routing));
  RETURN_FROM_KERNEL(route, routing);
}

fb_status fb_combine(const fb_routing* routing, int32_t target, uintptr_t stream) {
  FB_TRY(check_routing(routing));
  RETURN_FROM_KERNEL(combine, routing);
}
