"""What the CUDA kernel table chooses with each card's figures. It needs nvcc, but no GPU."""

import contextlib
import ctypes
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import fewbits as fb
import format_cases
import format_table
import pytest
import reference
from fewbits._calls import products, weights
from fewbits._formats.layout import Layout
from fewbits._loader import Backend, cuda, library

NATIVE = Path(__file__).parents[2] / "native"


class Card(NamedTuple):
    capability: int
    code: int  # the wheel's machine code that it runs
    processors: int
    shared_kb: int
    gb_per_second: int


CARDS = {
    "P100": Card(60, 60, 56, 48, 732),
    "V100": Card(70, 70, 80, 96, 900),
    "T4": Card(75, 75, 40, 64, 320),
    "A100": Card(80, 80, 108, 163, 2039),
    "RTX 3060": Card(86, 80, 28, 99, 360),
    "RTX 3090": Card(86, 80, 82, 99, 936),
    "RTX 4090": Card(89, 80, 128, 99, 1008),
    "H100": Card(90, 90, 132, 227, 3352),
    "B200": Card(100, 100, 148, 227, 8000),
    "RTX 5090": Card(120, 120, 170, 99, 1792),
    "Spark": Card(121, 120, 48, 99, 273),
}
SINCE_AMPERE = [name for name, card in CARDS.items() if card.capability >= 80]
GEFORCE = [name for name in CARDS if name.startswith("RTX")]
# Of Llama 3's 8B and 70B, as (N, K).
LAYERS = [(4096, 4096), (14336, 4096), (4096, 14336), (8192, 8192), (28672, 8192), (8192, 28672)]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("nvcc"):
        pytest.skip("needs Linux and nvcc")
    path = tmp_path_factory.mktemp("cards") / "cards.so"
    names = "products", "checks", "formats", "error", "hadamard"
    common = [NATIVE / f"common/{name}.c" for name in names]
    flags = ["-shared", "-std=c++17", "-Xcompiler=-fPIC", f"-I{NATIVE}", f"-I{NATIVE}/include"]
    sources = [Path(__file__).with_name("cards.cu"), *common]
    subprocess.run(["nvcc", *flags, "-o", path, *sources], check=True)
    return str(path)


@pytest.fixture
def plan(table, monkeypatch):
    backend = Backend("cuda", library.ffi().dlopen(table), 0, "cuda:0")
    show = ctypes.CDLL(table).show

    def make(name, shape, m, dtype="float16", format="nf4", dense=False, **changed):
        show(*CARDS[name])
        gpu = cuda.Gpu(name, CARDS[name].capability, 0)
        monkeypatch.setattr(cuda, "driver", lambda: cuda.Driver((13, 0), [gpu]))
        dtype = next(each for each in reference.DTYPES if each.name == dtype)
        layout = Layout((format_cases.FORMATS | format_cases.TRELLISES)[format], shape, dtype)
        weight = weights.Weight(backend, layout, dict.fromkeys(weights.PARTS, 256), None)
        request = products.Request(False, m, 0, dtype, dtype, False, 0.0, dense, None)
        return products.Plan(weight, request._replace(**changed))

    return make


@pytest.fixture
def families(plan):
    """The kernels chosen over the layers and these numbers of rows, less their tile sizes."""

    def chosen(card, *rows, **options):
        plans = (plan(card, shape, m, **options) for shape in LAYERS for m in rows)
        return {each.kernel.rstrip("_0123456789") for each in plans}

    return chosen


@pytest.mark.parametrize("format", ["nf4", "gptq", "fp8"])
@pytest.mark.parametrize("card", SINCE_AMPERE)
def test_each_kernel_gets_the_rows_that_it_is_for(families, card, format):
    tiled = {"wgmma_tiles", "wgmma_long"} if card == "H100" else {"mma_ring"}
    assert families(card, 1, 4, format=format, dense=True) == {"mma_rows"}
    assert families(card, 16, 32, 64, 128, format=format) <= {"mma_rows", *tiled}
    assert families(card, 256, 512, 4096, format=format) <= tiled
    assert "decode_then_dense" not in families(card, 16, 64, format=format, dense=True)
    if card != "H100":
        assert families(card, 4096, format=format, dense=True) == {"decode_then_dense"}


@pytest.mark.parametrize("format", ["q3_k", "int3", "iq2_xs", "iq3_s", "trellis_mul1"])
@pytest.mark.parametrize("card", SINCE_AMPERE)
def test_narrow_codes_have_kernels_of_their_own(plan, families, card, format):
    if card in ("A100", "H100"):
        assert plan(card, LAYERS[1], 1, format=format).kernel == "mma_narrow_1"
    assert families(card, 1, 4, 16, format=format, dense=True) <= {"mma_narrow", "wgmma_narrow"}
    assert families(card, 4096, format=format, dense=True) <= {"decode_then_dense", "widened_mma"}
    if card == "H100":
        assert families(card, 128, format=format, dense=True) == {"wgmma_narrow"}
        assert plan(card, LAYERS[1], 128, format=format).kernel == "wgmma_narrow_128"
    if card == "H100" and format in ("q3_k", "int3"):
        assert families(card, 32, format=format, backward=True) <= {"wgmma_tiles", "wgmma_wide"}
    elif format != "trellis_mul1":
        assert families(card, 32, format=format, backward=True) == {"widened_mma"}


@pytest.mark.parametrize("card", [*GEFORCE, "A100", "H100"])
def test_the_ranking_is_that_of_the_kernels_forced_on_an_h100(plan, card):
    """There they took 196 and 140 microseconds."""
    rows, ring = (plan(card, LAYERS[1], 256, kernel=k) for k in ("mma_rows_16", "mma_ring_64"))
    assert 1.1 < rows.microseconds / ring.microseconds < 1.6


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("card", SINCE_AMPERE)
def test_split_k_spreads_a_weight_with_few_outputs_over_the_card(plan, card, backward):
    """The same bytes with N and K swapped have 16 times the tiles, and would else be that much
    sooner done."""
    narrow, wide = (plan(card, s, 32, backward=backward) for s in ((1024, 16384), (16384, 1024)))
    assert 0.5 < narrow.microseconds / wide.microseconds < 2


@pytest.mark.parametrize("card", CARDS)
def test_no_estimate_beats_the_cards_memory(plan, card):
    for shape in LAYERS:
        reading = shape[0] * shape[1] / 2 / (CARDS[card].gb_per_second * 1e3)
        assert all(plan(card, shape, m).microseconds > reading for m in (1, 16, 256))


@pytest.mark.parametrize("format", ["gptq", "mxfp4", "nvfp4", "q4_k"])
@pytest.mark.parametrize("card", SINCE_AMPERE)
def test_one_row_backward_has_a_kernel_of_its_own(families, card, format):
    assert families(card, 1, format=format, backward=True) == {"mma_columns"}
    assert "mma_columns" not in families(card, 64, 512, format=format, backward=True)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_the_cheapest_kernel_that_takes_a_product_is_chosen(plan, card, backward):
    for shape, m in ((5760, 2880), 512), (LAYERS[1], 64), (LAYERS[2], 2):
        chosen, forced = plan(card, shape, m, backward=backward), {}
        for kernel in products.kernel_names(chosen.backend):
            with contextlib.suppress(fb.BackendError):
                forced[kernel] = plan(card, shape, m, backward=backward, kernel=kernel).microseconds
        assert len(forced) > 1
        assert chosen.microseconds == forced[chosen.kernel] == min(forced.values())


def test_the_manual_says_which_formats_have_tuned_kernels(plan):
    for key, tuned in format_table.tuned_in_the_manual().items():
        if key != "int8":  # LLM.int8's kernels have a table of their own
            kernel = plan("A100", LAYERS[0], 1, format=key).kernel
            assert kernel.startswith(("mma_rows", "mma_narrow")) == ("CUDA" in tuned), key


def test_blocks_pair_up_over_several_waves_of_an_even_number_of_tiles(plan, table):
    paired = ctypes.c_int.in_dll(ctypes.CDLL(table), "index_of_paired").value

    def is_paired(shape, m, **options):
        made = plan("H100", shape, m, kernel="wgmma_tiles_256", **options)
        return made.struct.tuning[paired]  # a field of cffi's does not keep its struct alive

    assert is_paired(LAYERS[1], 2048)
    assert not is_paired(LAYERS[1], 256)
    assert not is_paired((33 * 128, 4096), 2048)
    # The conformance cases that are meant to pair.
    assert is_paired((7160, 512), 1200)
    assert is_paired((328, 7168), 1200, backward=True)


def test_cards_before_ampere(families):
    for card in "P100", "V100", "T4":
        assert families(card, 1, dense=True) == {"fma_rows"}
        assert families(card, 4096, dense=True) == {"decode_then_dense"}
    assert families("T4", 16, 64, 512) == {"mma_tiles"}
    assert families("V100", 64, 512) == families("P100", 64, 512) == {"fma_tiles"}


@pytest.mark.parametrize("card", CARDS)
def test_long_float32_batches_go_to_the_callers_matmul(families, card):
    assert families(card, 4096, dtype="float32", dense=True) == {"decode_then_dense"}


@pytest.mark.parametrize("card", ["T4", "V100"])
def test_bfloat16_says_when_it_loses_the_tensor_cores(plan, card):
    with pytest.warns(RuntimeWarning, match="cuda:0 take float16 but not bfloat16.*Use float16"):
        slow = plan(card, LAYERS[1], 512, "bfloat16", dense=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert slow.microseconds > 3 * plan(card, LAYERS[1], 512, dense=True).microseconds
        plan(card, LAYERS[1], 1, "bfloat16")
        plan(card, LAYERS[1], 512, "bfloat16", exact=True)
        for other in "P100", "A100":
            plan(other, LAYERS[1], 512, "bfloat16")
