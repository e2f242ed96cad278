"""What other packages use of bitsandbytes beyond its documented calls."""

import copy
import ctypes
import importlib
import inspect
import pickle
import weakref

import pytest

MODULES = {
    "": "_top",
    ".autograd._functions": "_matmul",
    ".functional": "_functional",
    ".nn": "_nn",
    ".nn.modules": "_nn",
    ".nn.parametrize": "_parametrize",
    ".optim": "optim",
    ".utils": "_utils",
}
# docs/bitsandbytes.md lists these.
EXCEPTIONS = {
    "GlobalOutlierPooler",
    "maybe_rearrange_weight",
    *(f"MatMul{k}.{m}" for k in ("4Bit", "8bitFp", "8bitLt") for m in ("forward", "backward")),
    "GlobalOptimManager.index2config",
    "GlobalOptimManager.optimizer",
}


@pytest.fixture(scope="module")
def F(torch, need):
    return need("fewbits.compat._functional")


def instances(torch, name, kind):
    """Examples of a class, before and after use, since many attributes are set on the way."""
    if hasattr(kind, "get_instance") and name != "CUBLAS_Context":
        yield kind.get_instance()
    elif name == "MatmulLtState":
        yield kind()
    elif name == "QuantState":
        yield kind(torch.ones(1), (64,), torch.ones(16), 64, "nf4", torch.float32)
    elif name in ("Params4bit", "Int8Params"):
        yield kind(torch.randn(64, 64), requires_grad=False).to("cpu")
    elif "Linear" in name or "Embedding" in name:
        layer = kind(64, 64).to("cpu")
        if name != "OutlierAwareLinear":
            layer(torch.randn(2, 64) if "Linear" in name else torch.tensor([1]))
        yield layer
    elif issubclass(kind, torch.optim.Optimizer) and not name.startswith("Optimizer"):
        options = {"momentum": 0.9} if name.startswith(("SGD", "LARS")) else {}
        yield kind([torch.nn.Parameter(torch.ones(4))], lr=0.1, **options)


@pytest.mark.filterwarnings("ignore")
def test_every_public_class_and_attribute(torch, bnb):
    absent, seen = set(), 0
    for path, source in MODULES.items():
        theirs = importlib.import_module(f"bitsandbytes{path}")
        ours = importlib.import_module(f"fewbits.compat.{source}")
        for name, real in vars(theirs).items():
            home = getattr(real, "__module__", None) or ""
            if name[0] == "_" or not callable(real) or not home.startswith(theirs.__name__):
                continue
            if name not in ours.__all__:
                absent.add(name)
            elif inspect.isclass(real):
                mine = getattr(ours, name)
                own = [base for base in real.__mro__ if base.__module__.startswith("bitsandbytes")]
                wanted = [(key, mine) for base in own for key in vars(base)]
                pairs = zip(instances(torch, name, real), instances(torch, name, mine), strict=True)
                wanted += [(key, twin) for one, twin in pairs for key in vars(one)]
                seen += len(wanted)
                absent |= {f"{name}.{k}" for k, at in wanted if k[0] != "_" and not hasattr(at, k)}
    assert absent == EXCEPTIONS
    assert seen > 1000
    optim = importlib.import_module("fewbits.compat.optim")
    assert optim.adamw.Optimizer2State is optim.optimizer.Optimizer2State


def test_a_subclass_with_an_owner(torch, ft):
    class Moved(ft.Params4bit):
        def to(self, device):
            return self if self.bnb_quantized else self._quantize(device)

    owner, values = torch.nn.Module(), torch.randn(32, 64)
    weight = Moved(values, module=owner).to(torch.device("cpu"))
    assert (type(weight), weight.dtype, weight.module) == (Moved, torch.uint8, owner)
    assert owner.quant_state is weight.quant_state
    loaded = Moved.from_prequantized(
        weight.data, weight.quant_state.as_dict(True), device="cpu", module=owner
    )
    assert loaded.module is owner
    assert owner.quant_state is loaded.quant_state


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_belongs_to_its_own_layer_and_no_cycle_holds_it(torch, ft, clone):
    layers = ft.LinearNF4(64, 8), ft.Linear8bitLt(64, 8, has_fp16_weights=False)
    four, eight = clone([layer.to("cpu") for layer in layers])
    assert (layers[0].weight.module, four.weight.module) == (layers[0], four)
    assert eight.state.CB.data_ptr() == eight.weight.data_ptr() != layers[1].weight.data_ptr()
    references = weakref.ref(four), weakref.ref(eight)
    del four, eight
    assert [reference() for reference in references] == [None, None]


def test_chunks_and_views(torch, ft, F):
    weight = ft.Params4bit(torch.randn(32, 64), quant_type="nf4").to("cpu")
    for pieces in (torch.chunk(weight, 2), torch.split(weight, 512)):
        assert [(type(p), p.quant_type, len(p)) for p in pieces] == [
            (ft.Params4bit, "nf4", 512)
        ] * 2
        assert pieces[1].quant_state is weight.quant_state
        assert pieces[1].data_ptr() == weight.data_ptr() + 512
    expected = F.dequantize_4bit(weight, weight.quant_state)
    for view in (weight.view(-1), weight.view(32, 32), weight.view(32, 32).view(torch.bfloat16)):
        assert type(view) is torch.Tensor
        assert torch.equal(F.dequantize_4bit(view, weight.quant_state), expected)
    assert copy.copy(weight).data_ptr() == weight.data_ptr()


def test_edits_to_a_quant_state(torch, ft, F, error):
    layer, x = ft.LinearNF4(64, 32, False).to("cpu"), torch.randn(2, 64)
    state, expected = layer.weight.quant_state, layer(x)
    state.offset = float(state.offset)
    assert torch.equal(layer(x), expected)
    state.absmax = F.dequantize_blockwise(state.absmax, state.state2) + state.offset
    state.nested = False
    assert error(layer(x), expected) < 1e-4
    state.absmax = (2 * state.absmax).half()
    assert error(layer(x), 2 * expected) < 1e-2
    state.quant_type, state.dtype, state.shape = "fp4", torch.float16, [16, 128]
    decoded = F.dequantize_4bit(layer.weight, state)
    assert (decoded.dtype, decoded.shape) == (torch.float16, (16, 128))
    assert error(layer(x.view(1, 128)), x.view(1, 128) @ decoded.float().T) < 1e-2


@pytest.mark.parametrize("first", ["call", "move"])
def test_codes_that_lost_their_state_are_not_taken_for_floats(torch, ft, first):
    layer, x = ft.LinearNF4(64, 2, quant_storage=torch.bfloat16).to("cpu"), torch.randn(2, 64)
    expected, state = layer(x), layer.weight.quant_state
    layer.weight.quant_state = None
    assert layer.weight.to("cpu").shape == (32, 1)
    layer(x) if first == "call" else layer.to("cpu")
    assert layer.weight.quant_state is state
    assert torch.equal(layer.to("cpu")(x), expected)


def test_the_state_of_an_int8_product(torch, ft, F, error):
    from fewbits.compat import _matmul

    w, x = torch.randn(24, 40), torch.randn(5, 40)
    state = ft.MatmulLtState()
    state.has_fp16_weights = False
    expected = _matmul.matmul(x, w, state=state)
    assert error(expected, x @ w.T) < 0.03
    assert (state.CB.dtype, state.CxB) == (torch.int8, None)
    assert torch.equal(_matmul.matmul(x, state.CB.T, state=state), expected)
    assert torch.equal(_matmul.MatMul8bitLt.apply(x, w * 0, None, None, state), expected)

    layer = ft.Linear8bitLt(40, 24, False, False, threshold=torch.tensor(-1.0)).to("cpu")
    layer.state.CB, layer.state.SCB = state.CB, state.SCB
    assert torch.equal(layer(x), expected)
    layer.weight.SCB = 2 * state.SCB
    assert torch.equal(layer(x), 2 * expected)
    layer.state.reset_grads()
    assert torch.equal(layer(x), 2 * expected)
    layer.init_8bit_state()
    assert torch.equal(_matmul.matmul(x, layer.weight, state=layer.state), 2 * expected)


def test_other_spellings(torch, ft, F):
    values = torch.randn(8, 64)
    codes, state = F.quantize_4bit(values.half(), compress_statistics=None)
    assert F.QuantState.from_dict(state.as_dict() | {"dtype": "half"}, "cpu") == state
    layer = ft.Linear4bit(64, 8, compute_dtype=torch.float64, compress_statistics=None)
    assert torch.equal(layer(values.double()), layer(values).double())
    assert codes.shape == (256, 1)


@pytest.mark.parametrize(("name", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16")])
@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_raw_pointers(torch, torch_device, F, error, name, dtype, format):
    if torch_device == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, the pointers are the GPU's")
    pointer, integer = F.get_ptr, ctypes.c_int
    w = torch.randn(32, 128, device=torch_device).to(getattr(torch, dtype))
    codes, state = F.quantize_4bit(w, quant_type=format, compress_statistics=True)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if w.is_cuda else 0)
    scales, out, inner = w.new_empty(64, dtype=torch.float32), torch.empty_like(w), state.state2
    parts = map(pointer, (inner.code, state.absmax, inner.absmax, scales))
    F.lib.cdequantize_blockwise_fp32(*parts, integer(256), integer(64), stream)
    scales += state.offset
    decode = getattr(F.lib, f"cdequantize_blockwise_{name}_{format}")
    decode(pointer(None), *map(pointer, (codes, scales, out)), 64, w.numel(), stream)
    assert error(out, F.dequantize_4bit(codes, state)) < 1e-3
    x, y = w[0].clone(), w.new_empty(32)
    parts = map(pointer, (x, codes, scales, state.code, y))
    getattr(F.lib, f"cgemm_4bit_inference_naive_{name}")(32, 1, 128, *parts, 32, 64, 32, 64, stream)
    assert error(y, out.float() @ x.float()) < 1e-2
    with pytest.raises(ValueError, match="null"):
        decode(None, None, pointer(scales), pointer(out), 64, 64, stream)


def test_other_symbols_fail_at_the_call(F):
    symbol = F.lib.cget_managed_ptr
    symbol.restype = ctypes.c_void_p
    with pytest.raises(NotImplementedError, match="cget_managed_ptr"):
        symbol(8)
