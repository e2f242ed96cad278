/* Entry points of the optimizers. The workspace holds the norms, then the library's scratch. */
#include "common/optimizer.h"

#include "common/checks.h"

static bool has_its_slots(const fb_optimizer* o) {
  switch (o->rule) {
    case FB_ADAM:
      return (o->slots | FB_EXTRA) == (FB_FIRST | FB_SECOND | FB_EXTRA);
    case FB_ADEMAMIX:
      return o->slots == (FB_FIRST | FB_SECOND | FB_EXTRA);
    case FB_LION:
      return o->slots == FB_FIRST;
    case FB_SGD:
      return (o->slots | FB_FIRST) == FB_FIRST;
    case FB_RMSPROP:
      return (o->slots | FB_FIRST | FB_EXTRA) == (FB_FIRST | FB_SECOND | FB_EXTRA);
    case FB_ADAGRAD:
      return o->slots == FB_SECOND;
  }
  return false;
}

static fb_status check_list(const fb_optimizer* o, const fb_parameter* parameters, int32_t count) {
  FB_REQUIRE(o && o->size == sizeof *o, "the optimizer is missing or of another version");
  FB_REQUIRE(has_its_slots(o), "rule %d cannot have slots %d", (int)o->rule, (int)o->slots);
  FB_REQUIRE(!o->trust ||
                 ((unsigned)o->trust <= FB_TRUST_CLIP && (o->rule == FB_ADAM || o->rule == FB_SGD)),
             "rule %d cannot have trust ratio %d", (int)o->rule, (int)o->trust);
  FB_REQUIRE(count >= 0 && (parameters || !count), "the list of parameters is missing");
  for (int32_t i = 0; i < count; i++)
    FB_REQUIRE(parameters[i].count >= 0, "parameter %d has a negative size", (int)i);
  return FB_OK;
}

static fb_status check_parameter(const fb_parameter* p, int slots) {
  FB_TRY(fb_check_dtype(p->dtype));
  FB_TRY(fb_check_dtype(p->gradient_dtype));
  FB_REQUIRE(p->counter || p->step >= 1, "steps count from 1, not %lld", (long long)p->step);
  if (!p->count) return FB_OK;
  FB_REQUIRE(p->values && p->gradient, "a parameter has no values or no gradient");
  for (int slot = 0; slot < FB_SLOTS; slot++)
    FB_REQUIRE(!(slots >> slot & 1) ||
                   (p->states[slot] && !p->scales[slot] == !fb_has_8bit_state(p, slots)),
               "a parameter lacks state %d or its scales", slot);
  return FB_OK;
}

static fb_status make_job(fb_optimizer_job* job, const fb_optimizer* optimizer,
                          const fb_parameter* parameters, int32_t count, uintptr_t norms,
                          uintptr_t workspace) {
  FB_TRY(check_list(optimizer, parameters, count));
  for (int32_t i = 0; i < count; i++) FB_TRY(check_parameter(parameters + i, optimizer->slots));
  FB_REQUIRE(workspace || !count, "the optimizer has no workspace");
  *job = (fb_optimizer_job){optimizer, parameters, count,
                            optimizer->trust ? (fb_norms*)(norms ? norms : workspace) : 0,
                            (void*)(workspace + count * sizeof(fb_norms))};
  return FB_OK;
}

static fb_status step(const fb_context* context, const fb_optimizer_job* job, bool measured) {
  if (job->norms && !measured) FB_TRY(fb_backend_optimizer_measure(context, job));
  return fb_backend_optimizer_step(context, job);
}

fb_status fb_optimizer_workspace(const fb_optimizer* optimizer, const fb_parameter* parameters,
                                 int32_t count, int64_t* bytes) {
  FB_TRY(check_list(optimizer, parameters, count));
  *bytes = count * sizeof(fb_norms) + fb_backend_optimizer_scratch(parameters, count);
  return FB_OK;
}

fb_status fb_optimizer_measure(const fb_optimizer* optimizer, const fb_parameter* parameters,
                               int32_t count, uintptr_t norms, uintptr_t workspace, int32_t target,
                               uintptr_t stream) {
  fb_optimizer_job job;
  FB_TRY(make_job(&job, optimizer, parameters, count, norms, workspace));
  if (!count) return FB_OK;
  FB_REQUIRE(optimizer->trust && norms, "measure: no trust ratio, or nowhere to put the norms");
  FB_RETURN_ON_TARGET(target, stream, fb_backend_optimizer_measure(context, &job));
}

fb_status fb_optimizer_step(const fb_optimizer* optimizer, const fb_parameter* parameters,
                            int32_t count, uintptr_t norms, uintptr_t workspace, int32_t target,
                            uintptr_t stream) {
  fb_optimizer_job job;
  FB_TRY(make_job(&job, optimizer, parameters, count, norms, workspace));
  if (!count) return FB_OK;
  FB_RETURN_ON_TARGET(target, stream, step(context, &job, norms));
}
