"""A layer is as safe as nn.Linear: each of these gives the right answer or an exception."""

import copy
import threading
import time

import fewbits as fb
import pytest

FREED = (TypeError, RuntimeError)


@pytest.fixture(params=["nf4", "nested", "int8", "q4_k"])
def make(request, torch, ft):
    """Frozen layers of one kind, each with other weights. Those that can are still floats."""
    from format_cases import random_weight

    def make(cols=256, rows=32):
        if request.param == "q4_k":
            q = random_weight("q4_k", (rows, cols), seed=int(torch.randint(2**30, ())))
            layer = ft.QuantizedLinear(q, torch.randn(rows)).requires_grad_(False)
            return layer._apply(torch.clone)  # out of NumPy's memory
        if request.param == "int8":
            return ft.Linear8bitLt(cols, rows, has_fp16_weights=False).requires_grad_(False)
        nested = request.param == "nested"
        return ft.LinearNF4(cols, rows, compress_statistics=nested).requires_grad_(False)

    return make


@pytest.fixture
def x(torch, torch_device):
    return torch.randn(3, 256, device=torch_device)


@pytest.fixture
def layer(make, x):
    layer = make().to(x.device)
    layer(x), layer(x)
    return layer


def in_threads(*jobs):
    errors, start = [], threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        try:
            job()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(job,)) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def test_threads_that_make_the_first_call(torch, make):
    x = torch.randn(2, 1024)
    for _ in range(5):
        layer, results = make(1024, 512), []
        expected = copy.deepcopy(layer)(x)

        def call(layer=layer, results=results):
            results.append(layer(x))

        in_threads(call, call, call, layer.cpu, layer.weight.cpu)
        assert all(torch.equal(y, expected) for y in (*results, layer(x)))


@pytest.mark.parametrize("seconds", [0.5, pytest.param(60, marks=pytest.mark.slow)])
def test_eight_threads_call_move_and_reload(torch, torch_device, make, seconds):
    sources = [make(1024, 256).to(torch_device) for _ in range(2)]
    x = torch.randn(2, 1024, device=torch_device)
    states, rights = [s.state_dict() for s in sources], [source(x) for source in sources]
    layer, end, counts = copy.deepcopy(sources[0]), time.monotonic() + seconds, [0] * 4

    def repeating(kind, step):
        def job():
            while time.monotonic() < end or counts[kind] < 4:
                counts[kind] += 1
                step(counts[kind])

        return job

    def call(_):
        try:
            y = layer(x)
        except ValueError as error:
            if torch_device == "cpu" or "move one of them" not in str(error):
                raise
        else:
            assert any(torch.equal(y, right) for right in rights)

    def move(turn):
        if turn % 3:
            layer._apply(torch.clone)  # what a move to another device does, on any machine
        else:
            layer.cpu().share_memory().to(torch_device)

    def reload(turn):
        layer.load_state_dict(states[turn % 2])

    def assign(turn):
        layer.load_state_dict(copy.deepcopy(states[turn % 2]), assign=True)

    steps = [call] * 4 + [move, move, reload, assign]
    in_threads(*(repeating([call, move, reload, assign].index(step), step) for step in steps))


def test_a_kernel_keeps_the_memory_that_another_thread_replaces(torch, ft):
    # Blocks this large are unmapped when they are freed.
    layer = ft.QuantizedLinear(fb.quantize(torch.ones(4224, 8192, dtype=torch.float16), "dynamic8"))
    x, done = torch.ones(1, 8192), threading.Event()

    def call():
        try:
            assert all(layer(x).eq(8192).all() for _ in range(5))
        finally:
            done.set()

    def replace():
        while not done.is_set():
            layer.weight.data = layer.weight.to(copy=True)

    in_threads(call, replace)


def as_view(torch, tensor):
    """The same values, far into a buffer of their own."""
    flat = tensor.new_empty(4096 + tensor.numel())
    return flat[4096:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("size", [0, 64])
def test_freed_parts_are_refused(torch, make, x, size):
    for index in range(len(make().to(x.device)._held().parts)):
        layer = make().to(x.device)
        part = layer._held().parts[index]
        part.data = as_view(torch, part.data)
        layer(x), layer(x)
        part.untyped_storage().resize_(size)
        with pytest.raises(FREED, match="freed"):
            layer(x)


def test_a_storage_that_is_freed_and_filled_again_is_followed(torch, layer, x):
    codes = layer._held().parts[0]
    expected, saved = layer(x), codes.detach().clone()
    x.requires_grad_()
    (gradient,), y = torch.autograd.grad(layer(x).sum(), x), layer(x)
    storage = codes.untyped_storage()
    storage.resize_(0)
    with pytest.raises(FREED, match="freed"):
        torch.autograd.grad(y.sum(), x, retain_graph=True)
    obstacle = torch.zeros_like(saved)
    storage.resize_(obstacle.nbytes)
    codes.data.copy_(saved)
    assert torch.equal(layer(x), expected)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], gradient)


def test_layers_that_take_each_others_addresses_keep_their_gradients(torch, make, x):
    """As FSDP's do, which are freed after each pass and gathered again wherever there is room."""
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this PyTorch cannot move a storage to a given address")
    layers = [make().to(x.device) for _ in range(2)]

    def trade_places():
        for pair in zip(*(layer._held().parts for layer in layers), strict=True):
            first, second = (part.untyped_storage() for part in pair)
            if first.data_ptr() != second.data_ptr():
                contents = first.clone(), second.clone()
                first._swap_data_ptr_(second)
                first.copy_(contents[0]), second.copy_(contents[1])

    x.requires_grad_()
    expected = [torch.autograd.grad(layer(x).sum(), x)[0] for layer in layers]
    assert not torch.equal(*expected)
    trade_places()
    sums = [layer(x).sum() for layer in layers]
    trade_places()
    for total, gradient in zip(sums, expected, strict=True):
        assert torch.equal(torch.autograd.grad(total, x)[0], gradient)


def test_freed_arguments_are_refused(torch, layer, x):
    q = fb.quantize(torch.randn(32, 256, device=x.device))
    bias, out, rows = (as_view(torch, t) for t in (layer.bias.data, layer(x), x))
    calls = {
        rows: [lambda: layer(rows), lambda: fb.linear(rows, q), lambda: fb.quantize(rows)],
        bias: [lambda: fb.linear(x, q, bias)],
        out: [lambda: fb.linear(x, q, out=out)],
        q._parts["scales"]: [lambda: fb.linear(x, q), lambda: fb.dequantize(q)],
    }
    for tensor, uses in calls.items():
        for use in uses:
            use(), use()
        tensor.untyped_storage().resize_(0)
        for use in uses:
            with pytest.raises(FREED, match="freed"):
                use()


def test_an_optimizer_refuses_a_freed_view(torch, ft):
    value = torch.nn.Parameter(as_view(torch, torch.randn(64)))
    optimizer, value.grad = ft.optim.AdamW32bit([value]), torch.randn(64)
    optimizer.step()
    value.untyped_storage().resize_(0)
    with pytest.raises(FREED, match="freed"):
        optimizer.step()


def test_load_hooks_see_the_layer_and_come_first(torch, make, layer, x):
    other, seen = make().to(x.device), []

    def before(module, entries, prefix, *_):
        seen.append(type(module.weight))
        entries.update({prefix + key: value for key, value in other.state_dict().items()})

    layer._register_load_state_dict_pre_hook(before, with_module=True)
    layer.register_load_state_dict_post_hook(lambda module, _: seen.append(module(x)))
    torch.nn.Sequential(layer).load_state_dict({})
    assert seen[0] is type(other.weight)
    assert torch.equal(seen[1], other(x))


def test_inference_mode(torch, ft, make, x):
    other = make().to(x.device)
    with torch.inference_mode():
        layer, lazy = make().to(x.device), make()
        expected = layer(x)
        lazy.load_state_dict(layer.state_dict())
        assert torch.equal(lazy.to(x.device)(x), expected)
        assert torch.equal(copy.deepcopy(layer).cpu().to(x.device)(x), expected)
        model = ft.quantize_model(torch.nn.Sequential(torch.nn.Linear(256, 8)), device=x.device)
        dense = torch.nn.Linear(8, 8, device=x.device)
        ft.quantize_parameter(dense, "weight")
        dense.load_state_dict(dense.state_dict())
        assert dense(model(x)).shape == (3, 8)
        other.load_state_dict(layer.state_dict())
    for each in (layer, other):
        assert torch.equal(each(x), expected)
        assert torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0].any()


@pytest.mark.parametrize("change", ["load", "assign", "edit", "scale", "replace", "move"])
def test_changes_between_forward_and_backward(torch, make, layer, x, change):
    (expected,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    loss, other = layer(x).sum(), make().to(x.device)
    if change in ("load", "assign"):
        layer.load_state_dict(other.state_dict(), assign=change == "assign")
    elif change in ("edit", "scale"):
        layer._held().parts[change == "scale"].zero_()
    elif change == "replace":
        for mine, theirs in zip(layer._held().parts, other._held().parts, strict=True):
            mine.data = theirs.data
    else:
        layer._apply(torch.zeros_like)
    if change in ("load", "edit", "scale"):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, x)
    else:
        assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_and_transforms(torch, layer, x, decoded, error):
    from torch.autograd import forward_ad

    weight, tangent = decoded(layer), torch.randn_like(x)
    q = fb.QuantizedTensor.from_dict(layer.state_dict(), "weight")
    for function in (layer, lambda x: fb.linear(x, q)):
        function(x), function(x)
        with forward_ad.dual_level():
            found = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
        assert error(found, tangent @ weight.T) < 2e-2
        assert error(torch.func.jacfwd(function)(x[0]), weight) < 2e-2
        assert error(torch.func.jacrev(function)(x[0]), weight) < 1e-3
        per_row = torch.vmap(torch.func.grad(lambda row, f=function: f(row).sum()))(x)
        assert error(per_row, weight.sum(0).expand(3, -1)) < 1e-3


@pytest.mark.filterwarnings("ignore")
def test_trainable_int8_refuses_forward_mode(torch, ft):
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jacfwd(ft.Linear8bitLt(64, 8).requires_grad_(False))(torch.randn(64))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", ["nested", "int8"], indirect=True)
@pytest.mark.parametrize("tracer", ["jit", "fx", "pre_dispatch", "compile"])
def test_tracers_record_the_product(torch, layer, x, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.compiler.reset()
    trace = {
        "jit": lambda f: torch.jit.trace(f, x, check_trace=False),
        "fx": lambda f: make_fx(f)(x),
        "pre_dispatch": lambda f: make_fx(f, pre_dispatch=True)(x),
        "compile": lambda f: torch.compile(f, backend="eager"),
    }[tracer]
    q, other = fb.QuantizedTensor.from_dict(layer.state_dict(), "weight"), torch.randn_like(x)
    if tracer in ("fx", "pre_dispatch"):  # which refuse subclasses of Parameter
        layer = fb.torch.QuantizedLinear(q)
    for function in (lambda x: layer(x), lambda x: fb.linear(x, q)):
        function(x), function(x)
        assert torch.equal(trace(function)(other), function(other))
    if tracer != "compile":
        with pytest.raises(TypeError, match="cannot be traced"):
            trace(lambda x: fb.dequantize(fb.quantize(x, check_finite=False)))


def test_the_plan_cache_is_hit(torch, layer, x, monkeypatch):
    q = fb.QuantizedTensor.from_dict(layer.state_dict(), "weight")

    def calls():
        rows = x.clone().requires_grad_()
        (layer(rows) + fb.linear(rows, q)).backward(torch.ones(3, 32, device=x.device))
        with torch.no_grad():
            return fb.matmul(layer(x) + fb.linear(x, q), q), rows.grad

    expected = calls()
    monkeypatch.delattr("fewbits._ops.products.compute")
    monkeypatch.delattr("fewbits.torch._parts._learn")
    torch.testing.assert_close(calls(), expected, rtol=0, atol=0)


def test_the_cache_forgets_a_weight_that_is_gone(make, x):
    from fewbits.torch._parts import _located

    layer = make().to(x.device)
    before = set(_located)
    layer(x)
    (key,) = set(_located) - before
    del layer
    assert key not in _located
