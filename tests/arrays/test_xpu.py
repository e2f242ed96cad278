"""What is particular to SYCL: queues, contexts, DLPack, and the one runtime of a process."""

import shutil
import subprocess
import types

import fewbits as fb
import numpy as np
import pytest
import reference
from children import run_python
from fewbits import _checks, _loader
from fewbits._loader import library
from places import XPU_PLACES
from reference import assert_same_bits

W, X = reference.gaussian((512, 512)), reference.gaussian((40, 512), seed=1)


@pytest.fixture
def tensor(need):
    if not XPU_PLACES:
        pytest.skip("needs a SYCL device")
    with _loader.override("xpu,cpu"):
        yield need("dpctl.tensor")


@pytest.fixture
def new_queue(tensor, need):
    dpctl = need("dpctl")
    device = dpctl.get_devices()[fb.to_device(X, "xpu:0").__dlpack_device__()[1]]
    return lambda **options: dpctl.SyclQueue(device, **options)


def _expected():
    return np.asarray(fb.linear(fb.to_device(X, "xpu:0"), fb.quantize(W).to("xpu:0")))


def _late(tensor, values, queue):
    """An array that the queue will write only after a long chain of other work."""
    slow = tensor.ones(1 << 22, dtype="float32", sycl_queue=queue)
    array = tensor.asarray(values, sycl_queue=queue)
    for _ in range(8):
        slow = tensor.cos(slow)
    return array + 0 * slow[0]


@pytest.mark.parametrize("options", [{}, {"property": "in_order"}], ids=["any order", "in order"])
@pytest.mark.parametrize("stream", ["implied", "given"])
def test_work_and_results_stay_on_the_callers_queue(tensor, new_queue, options, stream):
    queue = new_queue(**options)
    given = {"stream": queue} if stream == "given" else {}
    q = fb.quantize(_late(tensor, W, queue), check_finite=False, **given)
    y = fb.linear(_late(tensor, X, queue), q, **given)
    assert y.sycl_queue == q.codes.sycl_queue == queue
    assert_same_bits(tensor.asnumpy(y), _expected())


def test_arguments_may_be_on_other_queues(tensor, new_queue):
    q, queue = fb.quantize(_late(tensor, W, new_queue())), new_queue()
    bias = _late(tensor, np.zeros(512, np.float32), new_queue())
    out = tensor.zeros((512, 40), dtype="float32", sycl_queue=new_queue()).T
    assert fb.linear(_late(tensor, X, queue), q, bias, out=out) is out
    assert_same_bits(tensor.asnumpy(out), _expected())
    assert_same_bits(np.asarray(fb.linear(fb.to_device(X, "xpu:0"), q)), _expected())


def test_a_chain_of_kernels_keeps_its_order_on_any_queue(new_queue):
    def chain(**stream):
        w = fb.to_device(W, "xpu:0")
        q = fb.quantize(w, nested=True, check_finite=False, **stream)
        int8 = fb.quantize(fb.dequantize(q, **stream), "int8", check_finite=False, **stream)
        return fb.linear(w, int8, threshold=3.0, **stream)

    queue = new_queue()
    assert not queue.is_in_order
    assert_same_bits(np.asarray(chain(stream=queue)), np.asarray(chain()))


def test_dlpack_both_ways(tensor):
    y = fb.linear(fb.to_device(X, "xpu:0"), fb.quantize(W).to("xpu:0"))
    taken = tensor.from_dlpack(y)
    assert_same_bits(tensor.asnumpy(taken), _expected())
    bare = types.SimpleNamespace(
        __dlpack__=taken.__dlpack__, __dlpack_device__=taken.__dlpack_device__
    )
    q = fb.quantize(bare)
    assert q.device == "xpu:0"
    assert_same_bits(np.asarray(q.codes), fb.quantize(_expected()).codes)


def test_what_dpctl_cannot_do_is_refused(tensor, new_queue, need):
    dpctl, queue = need("dpctl"), new_queue()
    q = fb.quantize(tensor.asarray(W, sycl_queue=queue))
    with pytest.raises(TypeError, match="dpctl and dpnp have no bfloat16"):
        fb.dequantize(q, dtype="bfloat16")
    with pytest.raises(ValueError, match="read-only"):
        q.codes[0] = 0
    apart = dpctl.SyclQueue(dpctl.SyclContext([queue.sycl_device]), queue.sycl_device)
    with pytest.raises(ValueError, match="in the default context"):
        fb.quantize(tensor.asarray(W, sycl_queue=apart))
    with pytest.raises(fb.BackendError, match="there is no device 99"):
        fb.to_device(W, "xpu:99")


def test_a_step_whose_coefficients_the_host_makes(torch):
    """PyTorch's optimizers count their steps on the host, unlike fb.optim."""
    if not XPU_PLACES:
        pytest.skip("needs a SYCL device")
    results = []
    for setting in ("cpu", "xpu"):
        param = torch.nn.Parameter(torch.tensor(W[:40]))
        param.grad, optimizer = torch.tensor(X), fb.torch.optim.AdamW32bit([param], lr=0.1)
        with _loader.override(setting):
            for _ in range(3):
                optimizer.step()
        results.append(param.detach().numpy())
    np.testing.assert_allclose(*results, atol=1e-5)


def test_no_second_runtime_is_loaded(tmp_path):
    if not library.installed("xpu") or not shutil.which("cc"):
        pytest.skip("needs the XPU library and a C compiler")
    other = tmp_path / "libsycl.so.99"
    command = ["cc", "-shared", f"-Wl,-soname,{other.name}", "-o", other, "-xc", "-"]
    subprocess.run(command, input="int stand_in;", text=True, check=True)
    script = f"""
import ctypes, fewbits
from fewbits._loader import runtimes, xpu
ctypes.CDLL({str(other)!r})
found = [backend for backend in fewbits.backends() if backend.name.startswith("xpu")]
print(runtimes.loaded(xpu.RUNTIME), any(backend.available for backend in found), found[0].reason)
"""
    printed = run_python(script)
    assert printed.startswith(f"{[str(other)]} False")
    assert "already uses another SYCL runtime" in printed


def test_the_streams_of_pytorch(torch, monkeypatch):
    """With stand-ins, since PyTorch has XPU streams only on a GPU."""
    from fewbits._arrays import torch_adapter

    stream = type("Stream", (), {"__module__": "torch.xpu.streams", "sycl_queue": 1 << 20})()
    assert _checks.stream_handle("stream", stream) == 1 << 20
    monkeypatch.delattr(torch._C, "_xpu_getCurrentRawStream", raising=False)
    monkeypatch.setattr(torch.xpu, "current_stream", {3: stream}.get)
    monkeypatch.setattr(torch_adapter, "stream_finder", torch_adapter.stream_finder.__wrapped__)
    assert torch_adapter.ADAPTER.stream("xpu:3") == 1 << 20
    with pytest.raises(ValueError, match="PyTorch cannot use"):
        torch_adapter.ADAPTER.use_stream("xpu:0", 0).__enter__()
