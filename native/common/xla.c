/* The handler behind JAX's custom calls: it sorts XLA's buffers by role and calls an entry point.
 */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/xla_abi.h"

enum { GPU_ALIGNMENT = 16 };

typedef struct job {
  fb_xla_call call;
  uintptr_t at[FB_XLA_ROLES];
  bool on_gpu;
  int32_t target;
  uintptr_t stream;
  void* allocated;
} job;

/* A GPU's workspace was sized when the call was traced. */
static fb_status reserve(job* j, int64_t bytes) {
  if (j->on_gpu) {
    FB_REQUIRE(bytes <= j->call.workspace_bytes, "the call was traced for another kind of GPU");
    return FB_OK;
  }
  if (bytes && !(j->allocated = malloc((size_t)bytes)))
    return fb_fail(FB_OUT_OF_MEMORY, "no memory for %lld bytes of workspace", (long long)bytes);
  j->at[FB_XLA_WORKSPACE] = (uintptr_t)j->allocated;
  return FB_OK;
}

static fb_status quantize(job* j) {
  const fb_xla_call* c = &j->call;
  const fb_quantize_options options = {sizeof options,
                                       c->method,
                                       c->has_levels ? c->levels : NULL,
                                       j->at[FB_XLA_IMPORTANCE],
                                       j->at[FB_XLA_NOT_FINITE],
                                       0,
                                       0};
  int64_t bytes;
  FB_TRY(fb_quantize_workspace(&c->weight, &options, &bytes));
  FB_TRY(reserve(j, bytes));
  return fb_quantize(&c->weight, &options, j->at[FB_XLA_X], c->dtype, j->at[FB_XLA_WORKSPACE],
                     j->target, j->stream);
}

static fb_status multiply(job* j) {
  const fb_xla_call* c = &j->call;
  fb_plan plan = {.size = sizeof plan,
                  .product = c->product,
                  .weight = &c->weight,
                  .m = c->m,
                  .groups = c->groups,
                  .dtype = c->dtype,
                  .bias_dtype = c->bias_dtype,
                  .exact = c->exact,
                  .threshold = c->threshold,
                  .activations = c->activations,
                  .target = j->target,
                  .kernel = FB_ANY_KERNEL};
  FB_TRY(fb_make_plan(&plan));
  FB_TRY(reserve(j, plan.workspace_bytes));
  return fb_multiply(&plan, j->at[FB_XLA_X], j->at[FB_XLA_BIAS], j->at[FB_XLA_INDICES],
                     j->at[FB_XLA_Y], j->at[FB_XLA_WORKSPACE], j->stream);
}

static fb_status step(job* j) {
  fb_xla_call* c = &j->call;
  fb_parameter parameter = {.values = j->at[FB_XLA_Y],
                            .gradient = j->at[FB_XLA_X],
                            .count = c->m,
                            .counter = j->at[FB_XLA_COUNTER],
                            .dtype = c->dtype,
                            .gradient_dtype = c->gradient_dtype};
  for (int slot = 0; slot < FB_SLOTS; slot++) {
    parameter.states[slot] = j->at[FB_XLA_STATE + slot];
    parameter.scales[slot] = j->at[FB_XLA_STATE_SCALES + slot];
  }
  c->optimizer.lr_address = j->at[FB_XLA_LR];
  int64_t bytes;
  FB_TRY(fb_optimizer_workspace(&c->optimizer, &parameter, 1, &bytes));
  FB_TRY(reserve(j, bytes));
  return fb_optimizer_step(&c->optimizer, &parameter, 1, 0, j->at[FB_XLA_WORKSPACE], j->target,
                           j->stream);
}

static fb_status read_call(const xla_frame* frame, job* j) {
  const xla_attributes* attributes = &frame->attributes;
  FB_REQUIRE(attributes->count == 1 && attributes->types[0] == XLA_ARRAY_ATTRIBUTE &&
                 attributes->values[0]->count == sizeof j->call,
             "the call was traced by another version of fewbits");
  memcpy(&j->call, attributes->values[0]->data, sizeof j->call);

  const int64_t inputs = frame->arguments.count, count = inputs + frame->results.count;
  FB_REQUIRE(count <= FB_XLA_MOST_BUFFERS, "the call has %lld buffers", (long long)count);
  for (int64_t i = 0; i < count; i++) {
    const xla_buffer* buffer =
        i < inputs ? frame->arguments.buffers[i] : frame->results.buffers[i - inputs];
    const int role = j->call.roles[i];
    FB_REQUIRE(role < FB_XLA_ROLES, "unknown role %d", role);
    j->at[role] = (uintptr_t)buffer->data;
    FB_REQUIRE(!j->on_gpu || j->at[role] % GPU_ALIGNMENT == 0, "XLA passed a misaligned buffer");
  }
  memcpy(j->call.weight.parts, j->at + FB_XLA_PART, sizeof j->call.weight.parts);
  return FB_OK;
}

static fb_status run(const xla_frame* frame, job* j) {
  FB_TRY(read_call(frame, j));
  const fb_xla_call* c = &j->call;
  if (!j->on_gpu) j->target = c->cpu_target;
  FB_REQUIRE(j->target >= 0, "FEWBITS_BACKEND allows no cpu backend");
  switch (c->operation) {
    case FB_XLA_QUANTIZE:
      return quantize(j);
    case FB_XLA_DEQUANTIZE:
      return fb_dequantize(&c->weight, j->at[FB_XLA_Y], c->dtype, j->target, j->stream);
    case FB_XLA_EMBEDDING:
      return fb_embedding(&c->weight, j->at[FB_XLA_INDICES], c->index_bytes, c->m, j->at[FB_XLA_Y],
                          c->dtype, j->target, j->stream);
    case FB_XLA_MULTIPLY:
      return multiply(j);
    case FB_XLA_STEP:
      return step(j);
  }
  return fb_fail(FB_BAD_ARGUMENT, "unknown operation %d", (int)c->operation);
}

static void* error_of(const xla_api* api, fb_status status) {
  if (status == FB_OK) return NULL;
  const int code = status == FB_BAD_ARGUMENT    ? XLA_INVALID_ARGUMENT
                   : status == FB_OUT_OF_MEMORY ? XLA_RESOURCE_EXHAUSTED
                                                : XLA_INTERNAL;
  xla_error_request request = {{sizeof request, NULL}, fb_last_error(), code};
  return api->create_error(&request);
}

static void* locate(const xla_frame* frame, job* j) {
  const xla_api* api = frame->api;
  if (api->head.size < sizeof *api)
    return error_of(api, fb_fail(FB_UNSUPPORTED, "on a GPU, fewbits needs a newer JAX"));
  xla_stream_request stream = {{sizeof stream, NULL}, frame->context, NULL};
  xla_ordinal_request ordinal = {{sizeof ordinal, NULL}, frame->context, 0};
  void* error = api->get_stream(&stream);
  if (!error) error = api->get_ordinal(&ordinal);
  j->stream = (uintptr_t)stream.stream;
  j->target = ordinal.ordinal;
  return error;
}

void* fb_xla_handler(void* call_frame) {
  const xla_frame* frame = call_frame;
  const xla_extension* extension = frame->head.extension;
  if (extension && extension->type == XLA_METADATA_EXTENSION) {
    /* XLA refuses a handler that claims to be newer than itself. */
    const int minor = frame->api ? frame->api->version.minor : 1;
    extension->metadata->version =
        (xla_version){{sizeof(xla_version), NULL},
                      0,
                      minor < XLA_NEWEST_MINOR_VERSION ? minor : XLA_NEWEST_MINOR_VERSION};
    extension->metadata->traits = XLA_GRAPH_SAFE;
    return NULL;
  }
  if (frame->stage != XLA_EXECUTE_STAGE) return NULL;
  job j = {.on_gpu = !strstr(fb_describe(), "\"targets\"")}; /* only the CPU library has those */
  void* error = j.on_gpu ? locate(frame, &j) : NULL;
  if (!error) error = error_of(frame->api, run(frame, &j));
  free(j.allocated);
  return error;
}
