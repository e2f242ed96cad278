/* The rows of the kernel table that run on panels: which tiles each takes, and when it may. */
#include "cpu/panel.h"

static double panel_cost(const fb_problem* p) {
  return fb_panel_cost(p, FB_BEST(p->target, fb_panel));
}
static fb_status panel_run(const fb_problem* p) {
  return fb_run_panels(p, FB_BEST(p->target, fb_panel));
}

const fb_multiplier fb_panel = {NULL, panel_cost, panel_run};

static const fb_panel_kernels* fixed_kernels(const fb_problem* p) {
  const int32_t t = p->target;
  const fb_panel_kernels* all = FB_VNNI_OR(
      t, fb_fixed_panels_vnni,
      FB_AVX512_OR(t, fb_fixed_panels_avx512, FB_AVX2_OR(t, fb_fixed_panels_avx2, NULL)));
  if (!all) return NULL;
  const fb_panel_kernels* both = all + fb_fixed_panel_index(p->weight);
  return fb_panel_cost(p, both + 1) < fb_panel_cost(p, both) ? both + 1 : both;
}

static bool fixed_supports(const fb_problem* p) { return fb_fixed.supports(p) && fixed_kernels(p); }
static double fixed_cost(const fb_problem* p) { return fb_panel_cost(p, fixed_kernels(p)); }
static fb_status fixed_run(const fb_problem* p) { return fb_run_panels(p, fixed_kernels(p)); }

const fb_multiplier fb_fixed_panel = {fixed_supports, fixed_cost, fixed_run};

/* Weights rounded to bfloat16 are only within the error bound when a sum has many terms. */
static bool may_round_weights(const fb_problem* p) {
  enum { FEWEST_TERMS = 64 };
  return p->dtype == FB_BFLOAT16 && !p->exact && p->inputs >= FEWEST_TERMS;
}

static const fb_panel_kernels* pair_kernels(const fb_problem* p) {
  return FB_AVX512BF16_OR(p->target, &fb_panel_avx512bf16,
                          FB_BFDOT_OR(p->target, &fb_panel_bfdot, NULL));
}

static bool pair_supports(const fb_problem* p) { return pair_kernels(p) && may_round_weights(p); }
/* On a Xeon the instruction takes three times as long as a float32 FMA. */
static double pair_cost(const fb_problem* p) {
  return fb_panel_cost(p, pair_kernels(p)) * (fb_cpu_core() == FB_INTEL ? 3 : 1);
}
static fb_status pair_run(const fb_problem* p) { return fb_run_panels(p, pair_kernels(p)); }

const fb_multiplier fb_pairs = {pair_supports, pair_cost, pair_run};

static const fb_panel_kernels* amx_kernels(const fb_problem* p) {
  return FB_AMX_OR(p->target, p->dtype == FB_BFLOAT16 ? &fb_panel_amx : &fb_panel_amx_split, NULL);
}

static bool amx_supports(const fb_problem* p) {
  return amx_kernels(p) && (p->dtype == FB_BFLOAT16 ? may_round_weights(p) : !p->exact);
}

static double amx_cost(const fb_problem* p) { return fb_panel_cost(p, amx_kernels(p)); }
static fb_status amx_run(const fb_problem* p) { return fb_run_panels(p, amx_kernels(p)); }

const fb_multiplier fb_amx = {amx_supports, amx_cost, amx_run};
