"""torch.compile, torch.export and CUDA graphs."""

import pytest


@pytest.fixture(autouse=True)
def _fresh_compiler(torch):
    torch.compiler.reset()


@pytest.fixture
def model(torch, torch_device, build):
    return torch.nn.Sequential(build(), torch.nn.ReLU(), build(128, 64)).to(torch_device)


def test_one_graph_forward_and_backward(torch, torch_device, model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (4, 7, 9):
        x = torch.randn(rows, 64, device=torch_device, requires_grad=True)
        inputs = [x, model[0].bias]
        found, expected = compiled(x), model(x)
        assert torch.equal(found, expected)
        pairs = (torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected))
        torch.testing.assert_close(*pairs)


def test_layers_of_one_shape_share_a_graph(torch, build):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    call = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=backend)
    x = torch.randn(4, 64)
    for layer in (build().to("cpu"), build().to("cpu")):
        assert torch.equal(call(layer, x), layer(x))
    assert len(graphs) == 1


def test_every_other_layer_compiles(torch, ft, torch_device):
    dense = torch.nn.Linear(64, 64)
    ft.quantize_parameter(dense, "weight")
    for table in (ft.EmbeddingNF4, ft.Embedding8bit):
        layers = table(10, 64), ft.Linear8bitLt(64, 64), ft.LinearNF4(64, 64), dense
        model = torch.nn.Sequential(*layers).to(torch_device)
        indices = torch.tensor([1, 2], device=torch_device)
        with torch.autocast(indices.device.type, torch.bfloat16):
            found = torch.compile(model, fullgraph=True, backend="aot_eager")(indices)
            assert torch.equal(found, model(indices))


def test_operators_keep_pytorchs_rules(torch, ft):
    parts, layout = ft.LinearNF4(64, 32).to("cpu")._parts()
    weight = [part.data for part in parts], layout
    x, bias = torch.randn(4, 64, requires_grad=True), torch.randn(32, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for name, arguments in {
        "matmul": (x, *weight, bias, None, 0.0, False, False),
        "matmul_kernel": (x.detach(), *weight, None, None, 0.0, False, False),
        "decode": (*weight, torch.float16),
        "decode_rows": (torch.tensor([1]), *weight, torch.float32),
        "trainable_int8": (x, torch.randn(32, 64), bias, 6.0),
    }.items():
        operator = getattr(torch.ops.fewbits, name).default
        results = torch.library.opcheck(operator, arguments, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_eager_calls_skip_the_dispatcher(torch, build):
    layer = build().to("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(4, 64, requires_grad=True)).sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::sum" in names
    assert not any(name.startswith("fewbits::") for name in names)


def test_export(torch, torch_device, model):
    x, other = torch.randn(2, 4, 64, device=torch_device)
    assert torch.equal(torch.export.export(model, (x,)).module()(other), model(other))


@pytest.mark.filterwarnings("ignore")
def test_vmap_and_jit_trace(torch, ft):
    layer = ft.LinearNF4(64, 32).to("cpu").requires_grad_(False)
    x, other = torch.randn(2, 3, 4, 64)
    assert torch.equal(torch.vmap(layer)(x), torch.stack([layer(rows) for rows in x]))
    assert torch.equal(torch.jit.trace(lambda x: layer(x), x)(other), layer(other))


def test_cuda_graph(torch, on_gpu, model):
    x = torch.randn(4, 64, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


def test_reduce_overhead_copies_only_the_input(torch, ft, on_gpu):
    layer = ft.LinearNF4(256, 256, bias=False).cuda()
    compiled = torch.compile(lambda x: layer(x), fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(4, 256, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(compiled(x), layer(x))
    (root,) = torch._inductor.cudagraph_trees.get_manager(0).get_roots()
    assert len(root.non_static_input_idx) == 1
