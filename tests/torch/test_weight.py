"""QuantizedWeight beside the floats that it stands for."""

import copy
import io
import pickle

import fewbits as fb
import pytest
from format_cases import random_weight

READS = {
    "arithmetic": lambda torch, w, x: 2 * w + w.square(),
    "reduction": lambda torch, w, x: w.norm(dim=1),
    "linear": lambda torch, w, x: torch.nn.functional.linear(x, w, x[0, :32]),
    "product": lambda torch, w, x: x[None] @ w.t(),
    "backward product": lambda torch, w, x: x[:, :32] @ w,
    "product from the left": lambda torch, w, x: w @ x.T,
    "einsum": lambda torch, w, x: torch.einsum("mk,nk->mn", x, w),
    "row": lambda torch, w, x: w[-3],
    "rows": lambda torch, w, x: w[3:9].T,
    "no rows": lambda torch, w, x: w[9:3],
    "columns": lambda torch, w, x: w[:, 5:70:2],
    "transposed rows": lambda torch, w, x: w.T[4:9],
    "picks": lambda torch, w, x: w[[1, -1, 1]],
    "mask": lambda torch, w, x: w[x[0, :32] > 0],
    "index_select": lambda torch, w, x: w.index_select(0, torch.tensor([2, 0], device=w.device)),
    "chunks": lambda torch, w, x: w.chunk(3)[1] * 1,
    "reshape": lambda torch, w, x: w.T.reshape(4, -1),
    "contiguous": lambda torch, w, x: w.T.contiguous(),
    "cat": lambda torch, w, x: torch.cat([w, x]),
    "data": lambda torch, w, x: w.data.clone(),
    "double": lambda torch, w, x: x.double() @ w.double().T,
    "half": lambda torch, w, x: w.half() * 1,
    "integers": lambda torch, w, x: (w.to(torch.int32), w.view(torch.int32) + 0)[1],
    "like": lambda torch, w, x: torch.ones_like(w) + w.new_zeros(256),
    "into": lambda torch, w, x: torch.empty_like(w).copy_(w),
    "numpy": lambda torch, w, x: torch.tensor(w.cpu().numpy()) + torch.tensor(w[0].tolist()),
}
EDITS = {
    "add_": lambda torch, w: w.add_(1),
    "data": lambda torch, w: w.data.zero_(),
    "copy_": lambda torch, w: w.copy_(torch.ones_like(w)),
    "item": lambda torch, w: w.__setitem__(3, 0.0),
    "row": lambda torch, w: w.data[3].fill_(1),
    "view of a view": lambda torch, w: w.view(-1)[5:].mul_(2),
    "transposed": lambda torch, w: w.T.mul_(2),
    "chunk": lambda torch, w: w.chunk(2)[0].zero_(),
    "out": lambda torch, w: torch.add(w, 1, out=w),
    "init": lambda torch, w: torch.nn.init.normal_(w),
    "foreach": lambda torch, w: torch._foreach_mul_([w], 2.0),
}


@pytest.fixture(params=["nf4", "int8", "gptq_act_order", "q4_k"])
def q(request):
    return random_weight(request.param, (32, 256))


@pytest.fixture
def layer(ft, q, torch_device):
    return ft.QuantizedLinear(q).to(torch_device).float()


@pytest.fixture
def values(torch, q, torch_device):
    return torch.from_numpy(fb.dequantize(q, dtype="float32")).to(torch_device)


@pytest.fixture
def x(torch, torch_device):
    return torch.randn(4, 256, device=torch_device)


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_whoever_reads_it_gets_values(torch, layer, values, x, mode):
    assert (layer.weight.shape, layer.weight.dtype) == (values.shape, torch.float32)
    for name, read in READS.items():
        with getattr(torch, mode)():
            found, expected = read(torch, layer.weight, x), read(torch, values, x)
            assert found.stride() == expected.stride(), name
            limit = 1e-3 * float(expected.abs().max()) if expected.numel() else 0
            torch.testing.assert_close(found.clone(), expected, rtol=0, atol=limit, msg=name)


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_an_edit_in_place_raises(torch, layer, values, mode):
    for edit in EDITS.values():
        with getattr(torch, mode)(), pytest.raises(RuntimeError, match="cannot be edited in place"):
            edit(torch, layer.weight)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.cpu().numpy()[0] = 0
    with pytest.raises(RuntimeError, match="cannot be trained"):
        layer.requires_grad_()
    assert torch.equal(layer.weight, values)


@pytest.mark.parametrize("how", ["data", "parameter", "state"])
def test_an_assignment_takes_effect(torch, ft, layer, values, x, how):
    if how == "data":
        layer.weight.data = 2 * values
    elif how == "parameter":
        layer.weight = torch.nn.Parameter(2 * values)
    else:
        layer.load_state_dict({"weight": values.bfloat16()})
        assert isinstance(layer.weight, ft.QuantizedWeight)
        with pytest.warns(UserWarning, match="holds them as floats"):
            layer.load_state_dict({"weight": 2 * values})
    assert torch.equal(layer(x), x @ (2 * values).T)
    assert torch.equal(layer.state_dict()["weight"], 2 * values)
    other = ft.QuantizedLinear(fb.quantize(values))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))


def test_products_and_look_ups_are_not_decoded(torch, layer, values, x, error, monkeypatch):
    monkeypatch.delattr("fewbits.torch._functions.dequantize")
    weight, picks = layer.weight, torch.tensor([3, 1], device=x.device)
    y = torch.nn.functional.linear(x.requires_grad_(), weight)
    assert error(torch.autograd.grad(y.sum(), x)[0], values.sum(0).expand(4, -1)) < 1e-3
    with torch.autocast(x.device.type, torch.bfloat16):
        assert error(x @ weight.T, x.detach().double() @ values.double().T) < 2e-2
    assert torch.equal(torch.nn.functional.embedding(picks, weight), values[picks])
    assert torch.equal(weight[picks] + weight[2], values[picks] + values[2])


@pytest.mark.parametrize("format", ["nf4", "gptq_act_order", "q4_k"])
def test_an_expert_of_a_stack(torch, ft, format):
    q = random_weight(format, (3, 8, 256))
    stack, values = ft.QuantizedWeight(q), torch.from_numpy(fb.dequantize(q))
    for pick in (1, [2, 0], slice(1, 3)):
        assert torch.equal(stack[pick], values[pick])
        assert torch.equal(stack.mT[pick], values.mT[pick])


@pytest.mark.parametrize("format", ["nf4", "gptq_act_order", "q4_k"])
@pytest.mark.parametrize("is_linear", [True, False])
def test_a_batch_of_products_decodes_no_stack(torch, ft, need, monkeypatch, format, is_linear):
    q = random_weight(format, (3, 8, 256))
    weights = ft.QuantizedWeight(q), torch.from_numpy(fb.dequantize(q))
    monkeypatch.delattr(need("fewbits.torch._functions"), "dequantize")
    x, results = torch.randn(3, 256 if is_linear else 8, 5).mT.requires_grad_(), []
    for weight in weights:
        y = x @ (weight.mT if is_linear else weight)
        results.append([y, *torch.autograd.grad(y.square().sum(), x)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_dispatch_mode_sees_only_plain_tensors(torch, ft, q, layer, x):
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not any(isinstance(each, ft.QuantizedWeight) for each in tree_leaves(args))
            if func.namespace == "fewbits":
                (parts,) = (each for each in args if isinstance(each, list))
                seen.append((func.overloadpacket.__name__, parts[0].data_ptr()))
            return func(*args, **(kwargs or {}))

    weight, picks = layer.weight, torch.tensor([3], device=x.device)
    table = ft.QuantizedEmbedding(q)
    table.weight = weight
    with torch.no_grad(), Watcher():
        (
            layer(x),
            x @ weight.T,
            table(picks),
            torch.nn.functional.embedding(picks, weight),
            weight + 1,
        )
    names = [*["matmul_kernel"] * 2, *["decode_rows"] * 2, "decode"]
    assert seen == [
        (name, getattr(weight, weight.__tensor_flatten__()[0][0]).data_ptr()) for name in names
    ]


def _saved(torch, weight):
    file = io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_copies_stay_packed(torch, ft, q, layer, values):
    weight = layer.weight
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), _saved(torch, weight)):
        assert isinstance(twin, ft.QuantizedWeight)
        assert isinstance(twin, torch.nn.Parameter)
        assert twin.nbytes == q.nbytes
        assert twin.data_ptr() != weight.data_ptr()
        assert torch.equal(twin, values)
    assert weight.half().data_ptr() == weight.data_ptr()
    assert weight.to("meta").nbytes == q.nbytes


@pytest.fixture
def reader(torch, ft, torch_device):
    """A module of another's class, with a tied weight."""

    class Reader(torch.nn.Module):
        def forward(self, x):
            return x @ self.w.T.to(x.dtype) * self.w[0].sum() + self.head(x)

    module = Reader()
    module.w = torch.nn.Parameter(torch.randn(32, 256))
    ft.quantize_parameter(module, "w", nested=True)
    module.head = ft.QuantizedLinear(fb.quantize(torch.randn(32, 256)))
    module.head.weight = module.w
    return module.to(torch_device)


def test_any_module_moves_copies_and_compiles_it(torch, ft, reader, x, torch_device):
    expected = reader(x)
    torch.compiler.reset()
    compiled = torch.compile(reader, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), expected)
    torch.testing.assert_close(torch.export.export(reader, (x,)).module()(x), expected)
    twin = copy.deepcopy(reader)
    for module in (reader, twin):
        assert module.half().cpu().to(torch_device).w.dtype == torch.float16
        assert module.float().w is module.head.weight
        assert torch.equal(module(x), expected)
    twin.to("meta").to_empty(device=torch_device).load_state_dict(reader.state_dict())
    assert isinstance(twin.w, ft.QuantizedWeight)
    assert torch.equal(twin(x), expected)
    assert ft.dequantize_model(reader).w is reader.head.weight
    assert not any(isinstance(each, ft.QuantizedWeight) for each in reader.parameters())


def test_an_exported_program_decomposes(torch, layer, x):
    program = torch.export.export(torch.nn.Sequential(layer), (x,)).run_decompositions()
    assert "fewbits.matmul_kernel.default" in {str(node.target) for node in program.graph.nodes}
    assert torch.equal(program.module()(2 * x), layer(2 * x))


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_accelerate_offloads_it(torch, ft, need, reader, layer, x, tmp_path, where):
    accelerate, model = need("accelerate"), torch.nn.ModuleDict({"a": layer, "b": reader})
    model.forward = lambda x: layer(x) + reader(x)
    expected = model(x)
    if where == "cpu":
        accelerate.cpu_offload(model, x.device)
    else:
        accelerate.disk_offload(model, tmp_path, x.device)
    assert layer.weight.is_meta
    assert torch.equal(model(x), expected)
