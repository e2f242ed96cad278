"""Every row of every kernel table, forced, against the float64 model."""

import contextlib
import functools

import format_cases
import numpy as np
import product_cases
import pytest
import reference
from fewbits import _loader
from fewbits._loader import candidates, cuda, library, xpu
from fewbits._ops.products import UnsupportedError, force_kernel, kernel_names
from places import BACKEND_PLACES
from product_cases import CASES

# A CPU gets the smaller cases only.
_MOST_WORK = {"cpu-scalar": 4e6, "cpu": 6e7, "SYCL CPU": 4e6}
_INSTRUCTION_SETS = ("avx2", "avx512", "vnni", "amx", "neon", "dotprod", "i8mm")
_VECTOR_ONLY = ("fixed", "planes", "slabs")


def _rows():
    for place in BACKEND_PLACES:
        with _loader.override(place.setting):
            names = kernel_names(_loader.backend_for(place.device))
        for name in [None, *names]:
            marks = [pytest.mark.gpu] if place.on_gpu else []
            yield pytest.param(place, name, id=f"{place.backend}-{name or 'chosen'}", marks=marks)


every_row = pytest.mark.parametrize(("backend", "kernel"), list(_rows()), indirect=["backend"])


def _cases_for(place, most_work=None):
    if not place.on_gpu:
        most_work = _MOST_WORK.get(place.backend, most_work or _MOST_WORK["cpu"])
    elif place.backend.startswith("xpu"):
        most_work = _MOST_WORK.get(xpu.driver().gpus[0].architecture, most_work)
    cases = (case for case in CASES if not case.activations or place.rounds_to(case.activations))
    return [case for case in cases if case.work <= (most_work or np.inf)]


@functools.cache
def _operands(place, case):
    given = product_cases.problem(case)
    # Reading outside an input would bring NaN into the result.
    x, bias = (None if a is None else place.fenced(a)[0] for a in (given.x, given.bias))
    offsets = None if given.offsets is None else place.put(given.offsets)
    return x, place.hold(given.stored), bias, offsets


def _check(place, kernel, case):
    operands = _operands(place, case)
    with force_kernel(kernel) as forcing:
        y = place.get(product_cases.run(case, *operands))
        product_cases.assert_close(case, y, forcing.plans[0].kernel)
        out, check_fence = place.fenced(np.full_like(y, np.nan))
        assert product_cases.run(case, *operands, out=out) is out
        check_fence()
        assert place.get(out).tobytes() == y.tobytes(), "a second run gave other bits"
        again = place.get(product_cases.run(case, *operands))
        assert again.tobytes() == y.tobytes(), "the shortcut gave other bits"


def _gpu_has(kernel):
    capability = cuda.driver().gpus[0].capability
    if "wgmma" in kernel:
        return capability == 90
    if "fp8" in kernel:
        return capability >= 89
    since_ampere = kernel.startswith(
        ("mma_rows", "mma_columns", "fma_columns", "mma_ring", "mma_narrow", "widened")
    )
    return capability >= (80 if since_ampere else 75 if "mma" in kernel else 0)


def _require_that_it_ran(place, kernel, count):
    """A row may be out of a target's reach only for lack of instructions, or of PyTorch."""
    if count:
        return
    if place.backend.startswith("xpu"):
        excused = "dense" in kernel
    elif place.backend.startswith("rocm"):
        excused = "dense" in kernel and place.library != "torch"
    elif place.on_gpu:
        excused = place.library != "torch" if "dense" in kernel else not _gpu_has(kernel)
    elif place.backend == "cpu-scalar" and kernel in _VECTOR_ONLY:
        excused = True
    elif "bf16" in kernel:
        features = library.open_library(next(candidates.for_device("cpu")).path)[1]["features"]
        excused = place != BACKEND_PLACES[0] or not {"avx512_bf16", "bf16"} & set(features)
    else:
        needs = [name for name in _INSTRUCTION_SETS if name in kernel.split("_")]
        excused = place != BACKEND_PLACES[0] or (needs and needs[0] not in place.backend)
    assert excused, f"{kernel} refused every case"
    pytest.skip(f"{kernel} cannot run on {place.backend} here")


@every_row
def test_products(backend, kernel):
    count, failures = 0, []
    for case in _cases_for(backend):
        try:
            _check(backend, kernel, case)
        except UnsupportedError:
            assert kernel, f"no kernel takes {case}"
            continue
        except AssertionError as error:
            failures.append(f"{case}: {str(error).splitlines()[0]}")
        count += 1
    assert not failures, f"{len(failures)} of {count} failed:\n" + "\n".join(failures[:12])
    _require_that_it_ran(backend, kernel, count)


def _one_of_each_kind(place, kernel):
    """Runs of the row on ragged cases, one for each path that it is likely to have."""
    seen = set()
    ragged_first = sorted(_cases_for(place, 3e7), key=lambda c: (c.m % 8 == 0, -c.k))
    for case in ragged_first:
        path = (case.dtype, case.nested) if place.on_gpu else ()
        path += format_cases.family_of(case.format)
        kind = (case.backward, bool(case.experts), case.activations, path)
        if kind not in seen:
            with contextlib.suppress(UnsupportedError), force_kernel(kernel) as forcing:
                y = product_cases.run(case, *_exact_operands(place, case))
                seen.add(kind)
            if kind in seen:
                yield case, place.get(y), forcing.plans[0].kernel


def _exact_operands(place, case, **changed):
    given = vars(product_cases.problem(case)) | changed
    x, bias, offsets = (
        None if given[name] is None else place.put(given[name]) for name in ("x", "bias", "offsets")
    )
    return x, _operands(place, case)[1], bias, offsets


@pytest.mark.sanitizer
@every_row
def test_a_few_products(backend, kernel):
    runs = list(_one_of_each_kind(backend, kernel))
    for case, y, chosen in runs:
        product_cases.assert_close(case, y, chosen)
    _require_that_it_ran(backend, kernel, len(runs))


@every_row
def test_nan_spoils_its_own_row_only(backend, kernel):
    runs = list(_one_of_each_kind(backend, kernel))
    for case, _, chosen in runs:
        given = product_cases.problem(case)
        row = given.offsets[-1] - 1 if case.experts else case.m // 2
        x = given.x.copy()
        x[row, -1] = np.nan
        with force_kernel(kernel):
            y = backend.get(product_cases.run(case, *_exact_operands(backend, case, x=x)))
        assert np.isnan(np.float32(y[row])).all(), case
        y[row] = given.expected[row]
        product_cases.assert_close(case, y, chosen)
    _require_that_it_ran(backend, kernel, len(runs))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("backend", "kernel"), [row for row in _rows() if row.values[0].on_gpu], indirect=["backend"]
)
def test_wrong_offsets_on_a_gpu_stay_in_bounds(backend, kernel):
    kind = kernel.split("_")[0] if kernel and kernel.startswith(("int8_many", "fp8_")) else None
    case = product_cases.Case(80 if kind else 40, 128, 256, "float16", experts=4, activations=kind)
    for offsets in ([0, 30, 10, 50, 40], [-9, 5, 2**31 - 1, -(2**31), 7], [40, 0, 40, 0, 40]):
        out, check_fence = backend.fenced(reference.gaussian((case.m, case.n), case.dtype))
        operands = _exact_operands(backend, case, offsets=np.int32(offsets))
        try:
            with force_kernel(kernel):
                product_cases.run(case, *operands, out=out)
        except UnsupportedError:
            pytest.skip(f"{kernel} does not take groups")
        check_fence()
