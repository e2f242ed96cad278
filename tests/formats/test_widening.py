"""Narrow codes become the nibbles and bytes that a GPU's kernels read, by every route to one."""

import pickle

import fewbits as fb
import numpy as np
import pytest
import reference
import small_models
from fewbits import _arrays, _loader, _tensor
from fewbits._calls import weights
from fewbits._formats import widening
from fewbits._formats.catalog import CATALOG
from fewbits._formats.layout import Layout
from fewbits._ops import repack
from format_cases import FORMATS, fits, random_weight
from reference import assert_same_bits

NARROW = [name for name, spec in FORMATS.items() if spec.is_narrow]


@pytest.mark.parametrize("format", NARROW)
def test_no_value_changes(backend, format):
    for shape in (s for s in [(2, 5, 2304), (3, 200), (256,), (0, 256)] if fits(format, s[-1])):
        q = random_weight(format, shape)
        wide = _tensor.widened(q)
        assert wide._layout.spec.bits == (8 if q._layout.spec.bits > 4 else 4)
        assert_same_bits(reference.decode(wide.to_dict("w")), reference.decode(q.to_dict("w")))
        if format in CATALOG and format[0] in "iu" and q._layout.spec.width:
            np.testing.assert_equal(repack.narrowed(wide).to_dict("w"), q.to_dict("w"))


@pytest.mark.parametrize("format", ["q2_k", "q6_k", "iq2_xs"])
def test_only_the_cpu_holds_narrow_codes(place, format):
    q = random_weight(format, (4, 512))
    for found in place.hold(q.to_dict("w")), q.to(place.device):
        assert found._layout.spec.is_narrow == (found.device == "cpu")
        assert_same_bits(_arrays.to_numpy(fb.dequantize(found)), reference.decode(q.to_dict("w")))


def test_a_move_to_a_gpu_sends_wide_parts(monkeypatch):
    q, sent = random_weight("q3_k", (4, 512)), []
    expected = _tensor.widened(q)
    monkeypatch.setattr(_arrays, "move", lambda array, device, like: sent.append(device) or array)
    found = _tensor.moved(q, "cuda:0")
    assert (found._layout, set(sent)) == (expected._layout, {"cuda:0"})
    np.testing.assert_equal(found._parts, expected._parts)


@pytest.mark.parametrize("route", ["to", "module", "to_empty", "pickle", "state_dict", "assigned"])
def test_so_does_each_of_pytorchs_routes(torch, ft, monkeypatch, route):
    """Once the layer is made, the CPU passes for a GPU."""
    q = random_weight("q5_k", (4, 256))
    layer, empty = ft.QuantizedLinear(q), ft.QuantizedLinear(q).to("meta")
    pickled, state = pickle.dumps(layer.weight), layer.state_dict()
    monkeypatch.setattr(ft._parts, "is_gpu", lambda device: device.type == "cpu")
    assert layer.weight.to("meta")._is_narrow

    def loaded(module, **options):
        module.load_state_dict(state, **options)
        return module.weight

    found = {
        "to": lambda: layer.weight.mT.to(torch.bfloat16).mT,
        "module": lambda: layer.cpu().weight,
        "to_empty": lambda: loaded(empty.to_empty(device="cpu")),
        "pickle": lambda: pickle.loads(pickled),
        "state_dict": lambda: loaded(layer),
        "assigned": lambda: loaded(empty, assign=True),
    }[route]()
    expected = _tensor.widened(q)
    assert Layout.from_text(found._layout) == expected._layout
    np.testing.assert_equal({n: getattr(found, n).numpy() for n in found._names}, expected._parts)


def test_and_a_model_that_transformers_loads(torch, ft, hf, monkeypatch, tmp_path):
    small_models.save("llama", tmp_path / "floats")
    model = hf.from_pretrained(tmp_path / "floats", quantization_config=hf.FewbitsConfig("int3"))
    model.save_pretrained(tmp_path / "packed")
    expected = small_models.logits(model)
    monkeypatch.setattr(ft._parts, "is_gpu", lambda device: device.type == "cpu")
    model = hf.from_pretrained(tmp_path / "packed")
    held = [p for p in model.parameters() if isinstance(p, ft.QuantizedWeight)]
    assert {Layout.from_text(weight._layout).spec.bits for weight in held} == {4}
    assert small_models.distance(small_models.logits(model), expected) < 0.02


def test_a_gpus_memory_is_planned_for_wide_codes(torch, ft, monkeypatch):
    layout = Layout("q2_k", (4, 256), np.dtype(np.float32))
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    for has_gpu, nbytes in (False, 84), (True, 164):
        monkeypatch.setattr(torch.cuda, "is_available", lambda has=has_gpu: has)
        assert ft._parts.planned_bytes(layout) == 4 * nbytes
    assert widening.wide_layout(layout).nbytes == 4 * 164


@pytest.mark.parametrize("bits", [0, 4, 8, 9, -1])
def test_a_width_that_a_library_does_not_know_is_refused(backend, bits):
    layout = Layout("int3", (2, 128), np.dtype(np.float32))
    library = _loader.backend_for(backend.device)
    weight = weights.Weight(library, layout, dict.fromkeys(layout.parts(), 256), None)
    weight.struct.format.bits = bits
    message = f"cannot have {bits} bits" if backend.device == "cpu" else "4 or 8 bits only"
    with pytest.raises((fb.FewbitsError, ValueError), match=message):
        weights.dequantize(weight, 0, layout.dtype, 0)
