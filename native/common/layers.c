/* Entry points of a transformer's layers. */
#include "common/layers.h"

#include <stddef.h>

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

static fb_status check_heads(const fb_attention* a) {
  FB_REQUIRE(a && a->kv_heads > 0 && a->heads % a->kv_heads == 0 && a->window >= 0,
             "attend: the heads do not form whole groups, or the window is negative");
  FB_TRY(check_matrix(a->dtype, a->batch, a->head_size));
  FB_TRY(check_matrix(a->dtype, a->heads, a->value_size));
  FB_TRY(fb_check_dtype(a->sink_dtype));
  FB_TRY(fb_check_dtype((fb_dtype)a->bias.element));
  if (a->head_size > FB_MOST_HEAD_SIZE || a->value_size > FB_MOST_HEAD_SIZE)
    return fb_fail(FB_UNSUPPORTED, "attend: heads have %d and %d elements, but the limit is %d",
                   a->head_size, a->value_size, FB_MOST_HEAD_SIZE);
  FB_REQUIRE(!a->consecutive || !(a->paged || a->bias.address),
             "attend: consecutive tokens can have neither pages nor a bias");
  FB_REQUIRE(a->rotary >= 0 && a->rotary <= a->head_size && a->rotary % 16 == 0,
             "attend: %d elements of %d cannot rotate", a->rotary, a->head_size);
  FB_REQUIRE(
      fb_can_prepare(a) || !(a->rotary || a->q.normalizes || a->k.normalizes || a->v.normalizes),
      "attend: these heads cannot be normalised or rotated");
  return FB_OK;
}

fb_status fb_attend_workspace(const fb_attention* a, int32_t target, int64_t* bytes) {
  const uintptr_t stream = 0;
  FB_TRY(check_heads(a));
  RETURN_FROM_KERNEL(attend_workspace, a, bytes);
}

fb_status fb_attend(const fb_attention* a, int32_t target, uintptr_t stream) {
  FB_TRY(check_heads(a));
  FB_REQUIRE(a->q.address && a->k.address && a->v.address && a->cache && a->out && a->workspace &&
                 (!a->rotary || (a->cos && a->sin)),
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

static bool holds_floats(const fb_strided* array) {
  return (unsigned)array->element <= FB_BFLOAT16;
}

static fb_status check_instruction(const fb_instruction* i) {
  FB_REQUIRE(i->opcode < FB_OPCODES && i->place <= FB_ACCUMULATOR && i->function < FB_FUNCTIONS &&
                 i->rounding <= FB_BFLOAT16 && (unsigned)i->array.element <= FB_BYTE,
             "interpret: an unknown instruction");
  FB_REQUIRE(i->place == FB_ARRAY ? i->array.address != 0 : i->opcode != FB_OP_GATHER,
             "interpret: an array is missing");
  FB_REQUIRE(i->place != FB_SLOT || (unsigned)i->index < FB_MOST_SLOTS, "interpret: no slot %d",
             i->index);
  FB_REQUIRE(i->opcode != FB_OP_STORE || i->place == FB_SLOT ||
                 (i->place == FB_ARRAY && holds_floats(&i->array)),
             "interpret: a store needs a slot or an array of floats");
  return FB_OK;
}

static fb_status check_programs(const fb_programs* all) {
  FB_REQUIRE(all && all->count > 0 && all->count <= FB_MOST_PROGRAMS,
             "interpret: there must be 1 to %d programs", FB_MOST_PROGRAMS);
  for (int p = 0, first = 0; p < all->count; first += all->programs[p++].count) {
    const fb_program* program = &all->programs[p];
    const fb_instruction* code = all->instructions + first;
    FB_REQUIRE(program->count > 0 && program->count <= FB_MOST_INSTRUCTIONS - first,
               "interpret: there must be 1 to %d instructions", FB_MOST_INSTRUCTIONS);
    for (int i = 0; i < program->count; i++) {
      FB_TRY(check_instruction(code + i));
      FB_REQUIRE(code[i].opcode != FB_OP_TURN || program->shape[3] % 2 == 0,
                 "interpret: a row of odd length has no pairs");
    }
    double elements = 1;
    for (int axis = 0; axis < FB_AXES; axis++) {
      FB_REQUIRE(program->shape[axis] > 0, "interpret: an empty shape");
      elements *= program->shape[axis];
    }
    if (elements > INT32_MAX ||
        (program->shape[3] > FB_MOST_ROW && fb_takes_rows(code, program->count)))
      return fb_fail(FB_UNSUPPORTED, "interpret: the shape is too large");
  }
  return FB_OK;
}

fb_status fb_interpret(const fb_programs* all, int32_t target, uintptr_t stream) {
  FB_TRY(check_programs(all));
  RETURN_FROM_KERNEL(interpret, all);
}

fb_status fb_multiply_result(const fb_plan* plan, const fb_programs* programs, int32_t keeps_x,
                             uintptr_t x, uintptr_t bias, uintptr_t offsets, uintptr_t y,
                             uintptr_t workspace, uintptr_t stream) {
  const fb_operands operands = {(const void*)x, (const void*)bias, (const int32_t*)offsets,
                                (void*)y, (void*)workspace};
  FB_TRY(fb_check_operands(plan, &operands));
  FB_TRY(check_programs(programs));
#ifdef FB_FUSES_ROUNDING
  if (fb_backend_takes_result(plan, programs, &operands))
    FB_RETURN_ON_TARGET(plan->target, stream,
                        fb_backend_multiply_result(context, plan, programs, keeps_x, &operands));
#endif
  (void)keeps_x;
  FB_TRY(fb_interpret(programs, plan->target, stream));
  return fb_multiply(plan, x, bias, offsets, y, workspace, stream);
}

static fb_status check_convolution(const fb_convolution* c) {
  FB_REQUIRE(
      c && c->x.address && c->out.address && c->weight.address && !c->kept == !c->state.address,
      "convolve: an array is missing");
  FB_REQUIRE(!c->function || c->function == FB_SILU, "convolve: the only function is SiLU");
  const int32_t element = c->x.element;
  FB_TRY(check_matrix((fb_dtype)element, c->batch, c->channels));
  FB_REQUIRE(c->tokens > 0 && c->taps > 0, "convolve: no tokens or no taps");
  FB_REQUIRE(!c->consecutive || c->kept, "convolve: consecutive rows need a state");
  if (c->taps > FB_MOST_TAPS || c->kept > FB_MOST_TAPS || c->tokens > 8 * MOST_SEQUENCES ||
      (c->kept && (c->tokens > 1 || c->kept < c->taps - 1)) || c->out.element != element ||
      c->weight.element != element || (c->bias.address && c->bias.element != element) ||
      (c->kept && c->state.element != element))
    return fb_fail(FB_UNSUPPORTED, "convolve: these sizes or dtypes are not served");
  return FB_OK;
}

fb_status fb_convolve(const fb_convolution* c, int32_t target, uintptr_t stream) {
  FB_TRY(check_convolution(c));
  RETURN_FROM_KERNEL(convolve, c);
}

static bool has_floats(const fb_strided* array) { return array->address && holds_floats(array); }

static fb_status short_convolve(const fb_short_convolution* c, bool backward, int32_t target,
                                uintptr_t stream) {
  FB_REQUIRE(c && !c->convolution.kept && (!backward || has_floats(&c->grad_x)),
             "short_convolve: it has a state, or a gradient is missing");
  FB_TRY(check_convolution(&c->convolution));
  RETURN_FROM_KERNEL(short_convolve, c, backward);
}

fb_status fb_short_convolve(const fb_short_convolution* c, int32_t target, uintptr_t stream) {
  return short_convolve(c, false, target, stream);
}

fb_status fb_short_convolve_backward(const fb_short_convolution* c, int32_t target,
                                     uintptr_t stream) {
  return short_convolve(c, true, target, stream);
}

static fb_status check_recurrence(const fb_recurrence* r) {
  FB_REQUIRE(r && r->q.address && r->k.address && r->v.address && r->out.address &&
                 r->step.address && r->last_state.address,
             "recur: an array is missing");
  FB_REQUIRE(r->tokens > 0 && r->key_heads > 0 && r->heads % r->key_heads == 0,
             "recur: no tokens, or the heads do not form whole groups");
  FB_REQUIRE((!r->step_function || r->step_function == FB_SOFTPLUS) &&
                 (!r->beta_function || r->beta_function == FB_SIGMOID),
             "recur: the step takes only softplus, and beta only the sigmoid");
  FB_REQUIRE(!r->consecutive || (r->tokens == 1 && r->first_state.address == r->last_state.address),
             "recur: consecutive rows have one token each, and one state in place");
  FB_REQUIRE(!r->selective || (r->rate.address && r->key_heads == 1 && r->value_size == 1 &&
                               !r->beta.address && !r->normalizes),
             "recur: a selective scan has rates, one key head and one value, and no beta or norm");
  const int32_t element = r->v.element;
  FB_TRY(check_matrix((fb_dtype)element, r->batch, r->key_size));
  FB_TRY(check_matrix((fb_dtype)element, r->heads, r->value_size));
  const fb_strided* others[] = {&r->step, &r->beta,        &r->step_bias, &r->rate,
                                &r->skip, &r->first_state, &r->last_state};
  bool served = r->q.element == element && r->k.element == element && r->out.element == element;
  for (size_t i = 0; i < sizeof others / sizeof *others; i++) served &= holds_floats(others[i]);
  if (!served || r->key_size > (r->selective ? FB_MOST_SELECTIVE_KEYS : FB_MOST_KEY_SIZE))
    return fb_fail(FB_UNSUPPORTED, "recur: these sizes or dtypes are not served");
  return FB_OK;
}

fb_status fb_recur(const fb_recurrence* r, int32_t target, uintptr_t stream) {
  FB_TRY(check_recurrence(r));
  RETURN_FROM_KERNEL(recur, r);
}

static fb_status check_delta_rule(const fb_delta_rule* rule, bool backward) {
  FB_REQUIRE(rule, "delta_rule: no request");
  const fb_recurrence* r = &rule->recurrence;
  FB_TRY(check_recurrence(r));
  FB_REQUIRE(r->beta.address && r->q_scale != 0 && !r->skip.address,
             "delta_rule: it takes a beta and a scale, and no skip");
  if (!backward) return FB_OK;
  FB_REQUIRE(!r->step_function && !r->beta_function && !r->step_bias.address && !r->rate.address &&
                 !r->rate_is_log && r->least_step == -INFINITY && r->most_step == INFINITY,
             "delta_rule: its gradients take the decay's logarithm, and no other gate");
  FB_REQUIRE(has_floats(&rule->grad_q) && has_floats(&rule->grad_k) && has_floats(&rule->grad_v) &&
                 has_floats(&rule->grad_step) && has_floats(&rule->grad_beta) &&
                 holds_floats(&rule->grad_first_state),
             "delta_rule: a gradient is missing");
  return FB_OK;
}

static fb_status delta_rule(const fb_delta_rule* rule, bool backward, int32_t target,
                            uintptr_t stream) {
  FB_TRY(check_delta_rule(rule, backward));
  RETURN_FROM_KERNEL(delta_rule, rule, backward);
}

fb_status fb_apply_delta_rule_workspace(const fb_delta_rule* rule, int32_t target, int64_t* bytes) {
  const uintptr_t stream = 0;
  FB_TRY(check_delta_rule(rule, rule && rule->grad_v.address));
  RETURN_FROM_KERNEL(delta_rule_workspace, rule, bytes);
}

fb_status fb_apply_delta_rule(const fb_delta_rule* rule, int32_t target, uintptr_t stream) {
  return delta_rule(rule, false, target, stream);
}

fb_status fb_apply_delta_rule_backward(const fb_delta_rule* rule, int32_t target,
                                       uintptr_t stream) {
  return delta_rule(rule, true, target, stream);
}

static fb_status check_rank(int32_t rank) {
  if (rank > 0 && rank <= FB_MOST_RANK) return FB_OK;
  return fb_fail(FB_UNSUPPORTED, "the rank is %d, but must be 1 to %d", rank, FB_MOST_RANK);
}

static fb_status multiply_thin(const fb_thin_products* all, int64_t* bytes, int32_t target,
                               uintptr_t stream) {
  FB_REQUIRE(all && all->count > 0 && all->count <= FB_MOST_THIN &&
                 (unsigned)all->kind <= FB_CORRELATE && (unsigned)all->groups <= MOST_SEQUENCES,
             "multiply_thin: there must be 1 to %d products of a known kind", FB_MOST_THIN);
  bool whole = !all->groups == !all->offsets && (all->workspace || all->kind == FB_CORRELATE);
  for (const fb_thin_product* p = all->products; p < all->products + all->count; p++) {
    FB_TRY(check_rows(all->dtype, all->m, p->cols, FB_MOST_PAIRS));
    FB_TRY(check_rank(p->rank));
    whole &= p->wide && p->thin && has_floats(&p->factor);
  }
  FB_REQUIRE(whole || bytes, "multiply_thin: an array is missing");
  RETURN_FROM_KERNEL(multiply_thin, all, bytes);
}

fb_status fb_multiply_thin_workspace(const fb_thin_products* all, int32_t target, int64_t* bytes) {
  return multiply_thin(all, bytes, target, 0);
}

fb_status fb_multiply_thin(const fb_thin_products* all, int32_t target, uintptr_t stream) {
  return multiply_thin(all, NULL, target, stream);
}

int32_t fb_takes_adapters(const fb_plan* plan, const fb_thin_products* all) {
  if (!plan || !all || all->kind != FB_WIDEN || all->groups || all->dtype != plan->dtype ||
      all->m != plan->m || !all->m || all->count != 1 + plan->sibling_count)
    return false;
  for (int i = 0; i < all->count; i++) {
    const fb_thin_product* p = &all->products[i];
    const int64_t outputs = i ? plan->siblings[i - 1].weight->rows : fb_plan_outputs(plan);
    if (p->cols != outputs || !outputs || p->rank < 1 || p->mask) return false;
  }
#ifdef FB_FUSES_ROUNDING
  return fb_backend_takes_adapters(plan, all);
#else
  return false;
#endif
}

fb_status fb_multiply_adapted(const fb_plan* plan, const fb_thin_products* all, uintptr_t x,
                              uintptr_t bias, uintptr_t offsets, uintptr_t y, uintptr_t workspace,
                              uintptr_t stream) {
  const fb_operands operands = {(const void*)x, (const void*)bias, (const int32_t*)offsets,
                                (void*)y, (void*)workspace};
  FB_TRY(fb_check_operands(plan, &operands));
#ifdef FB_FUSES_ROUNDING
  if (fb_takes_adapters(plan, all)) {
    for (const fb_thin_product* p = all->products; p < all->products + all->count; p++)
      FB_REQUIRE(p->thin && has_floats(&p->factor), "multiply_adapted: an array is missing");
    FB_RETURN_ON_TARGET(plan->target, stream,
                        fb_backend_multiply_adapted(context, plan, all, &operands));
  }
#endif
  (void)all, (void)stream;
  return fb_fail(FB_UNSUPPORTED, "this product's kernel cannot add these adapters");
}

static fb_status merge(const fb_merger* m, int64_t* bytes, int32_t target, uintptr_t stream) {
  FB_REQUIRE(m && (bytes ||
                   (m->out && m->workspace && has_floats(&m->of_rows) && has_floats(&m->of_cols))),
             "merge: an array is missing");
  FB_TRY(bytes ? fb_check_layout(m->weight) : fb_check_weight(m->weight));
  FB_TRY(check_rows(m->dtype, m->weight->rows, m->weight->cols, FB_MOST_PAIRS));
  FB_TRY(check_rank(m->rank));
  RETURN_FROM_KERNEL(merge, m, bytes);
}

fb_status fb_merge_workspace(const fb_merger* merger, int32_t target, int64_t* bytes) {
  return merge(merger, bytes, target, 0);
}

fb_status fb_merge(const fb_merger* merger, int32_t target, uintptr_t stream) {
  return merge(merger, NULL, target, stream);
}

fb_status fb_pack_factors(const fb_packing* p, int32_t target, uintptr_t stream) {
  FB_REQUIRE(p && (p->products || !p->product_count) && (p->mergers || !p->merger_count),
             "pack_factors: the requests are missing");
  int64_t bytes;
  for (int i = 0; i < p->product_count; i++) {
    FB_TRY(multiply_thin(p->products[i], &bytes, target, stream));
    FB_REQUIRE(p->products[i]->workspace && !p->products[i]->groups,
               "pack_factors: a request has groups, or no workspace");
  }
  for (int i = 0; i < p->merger_count; i++) {
    FB_TRY(merge(p->mergers[i], &bytes, target, stream));
    FB_REQUIRE(p->mergers[i]->workspace, "pack_factors: a request has no workspace");
  }
  RETURN_FROM_KERNEL(pack_factors, p);
}

fb_status fb_cross_entropy(const fb_logits* l, int32_t target, uintptr_t stream) {
  FB_REQUIRE(l && l->logits && l->targets && l->losses, "cross_entropy: an array is missing");
  FB_TRY(check_rows(l->dtype, l->rows, l->cols, INT32_MAX));
  RETURN_FROM_KERNEL(cross_entropy, l);
}

static fb_status check_experts(int32_t tokens, int32_t experts, int32_t top) {
  FB_REQUIRE(tokens > 0 && experts > 0 && top > 0, "routing: no tokens, experts or choices");
  if (experts > FB_MOST_EXPERTS)
    return fb_fail(FB_UNSUPPORTED, "routing: %d experts, but the limit is %d", experts,
                   FB_MOST_EXPERTS);
  return FB_OK;
}

fb_status fb_route(const fb_router* r, int32_t target, uintptr_t stream) {
  FB_REQUIRE(r && r->logits && r->choices && r->weights && holds_floats(&r->bias),
             "route: an array is missing");
  FB_TRY(check_experts(r->tokens, r->experts, r->top));
  FB_TRY(fb_check_dtype(r->dtype));
  FB_TRY(fb_check_dtype(r->weight_dtype));
  FB_REQUIRE(r->top <= r->experts, "route: the top %d of %d experts", r->top, r->experts);
  FB_REQUIRE((unsigned)r->scoring < FB_BY_SUM && (unsigned)r->weighting <= FB_BY_SUM &&
                 r->weighting != FB_BY_SIGMOID,
             "route: an unknown scoring");
  FB_REQUIRE(!r->groups || (r->groups > 0 && r->top_groups > 0 && r->experts % r->groups == 0 &&
                            r->experts / r->groups > 1),
             "route: %d experts do not form %d groups", r->experts, r->groups);
  RETURN_FROM_KERNEL(route, r);
}

fb_status fb_pick(const fb_greedy* g, int32_t target, uintptr_t stream) {
  FB_REQUIRE(g && g->logits && g->tokens && (g->banned || !g->banned_count),
             "pick: an array is missing");
  FB_TRY(fb_check_dtype(g->dtype));
  FB_REQUIRE(g->rows > 0 && g->cols > 0 && g->cols < 1 << 30 && g->row_stride >= g->cols,
             "pick: %d rows of %d logits", g->rows, g->cols);
  FB_REQUIRE((unsigned)g->banned_count <= FB_MOST_BANNED, "pick: %d banned tokens, of at most %d",
             g->banned_count, FB_MOST_BANNED);
  RETURN_FROM_KERNEL(pick, g);
}

fb_status fb_sample(const fb_sampling* s, int32_t target, uintptr_t stream) {
  FB_REQUIRE(s && s->scores && s->noise && s->tokens, "sample: an array is missing");
  FB_REQUIRE(s->rows > 0 && s->cols > 0 && s->top_k >= 0, "sample: the best %d of %d x %d scores",
             s->top_k, s->rows, s->cols);
  RETURN_FROM_KERNEL(sample, s);
}

static fb_status check_mixture(const fb_mixture* m, bool has_the_rest) {
  FB_REQUIRE(m->tokens_rows && m->sorted_rows && m->choices && m->places && has_the_rest,
             "routing: an array is missing");
  FB_TRY(check_experts(m->tokens, m->experts, m->top));
  FB_TRY(fb_check_dtype(m->weight_dtype));
  return check_rows(m->dtype, (int64_t)m->tokens * m->top, m->cols, FB_MOST_PAIRS);
}

fb_status fb_dispatch(const fb_mixture* m, int32_t target, uintptr_t stream) {
  FB_REQUIRE(m, "dispatch: no request");
  FB_TRY(check_mixture(m, m->sorted_experts && m->offsets));
  RETURN_FROM_KERNEL(dispatch, m);
}

fb_status fb_combine(const fb_mixture* m, int32_t target, uintptr_t stream) {
  FB_REQUIRE(m, "combine: no request");
  FB_TRY(check_mixture(m, m->weights));
  RETURN_FROM_KERNEL(combine, m);
}

fb_status fb_combine_backward(const fb_mixture_gradient* g, int32_t target, uintptr_t stream) {
  FB_REQUIRE(g, "combine_backward: no request");
  FB_TRY(check_mixture(&g->mixture, g->mixture.weights && g->grad_rows && g->grad_weights));
  RETURN_FROM_KERNEL(combine_backward, g);
}
