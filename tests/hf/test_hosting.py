"""Models with experts and embedding tables in pinned host memory. The CPU stands in for a GPU."""

import gc
import itertools
from unittest import mock

import fetch_model
import fewbits as fb
import generation
import pytest
import small_models
from fewbits import _dtypes, _tensor
from fewbits._calls import memory
from fewbits._cli import main
from fewbits._formats.catalog import CATALOG
from fewbits._formats.layout import Layout, of_trellis
from fewbits._formats.samples import random_parts
from small_models import distance, logits

LAYERS = 4
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 128, "head_dim": 64}
FEW = {"num_experts": 4, "moe_intermediate_size": 32}  # as trellis codes are slow to make


@pytest.fixture
def fetches(torch, hf, torch_device, monkeypatch):
    """The calls of fb_fetch."""
    from fewbits._record import tracer
    from fewbits.hf import _hosting
    from fewbits.torch import _pinned

    spy = mock.Mock(side_effect=fetch_model.fetch if torch_device == "cpu" else memory.fetch)
    monkeypatch.setattr(memory, "fetch", spy)
    if torch_device == "cpu":
        monkeypatch.setattr(tracer, "_NEUTRAL", (*tracer._NEUTRAL, "fetch_model"))
        card = torch.device("cpu")
        for name, stand_in in {
            "get_max_memory": lambda given: {card: given["cpu"], "cpu": 2**30},
            "_is_gpu": lambda place: place is card,
            "_device_of": lambda gpu: gpu,
            "_free_bytes": lambda gpu: 2**30,
        }.items():
            monkeypatch.setattr(_hosting, name, stand_in)
        monkeypatch.setattr(_pinned, "_allocate", lambda n, _: (torch.empty(n).byte(),) * 2)
    return spy


@pytest.fixture
def pair(torch, hf, torch_device, fetches, tmp_path):
    """Loads a model with room on the card for so many layers' experts, and a whole one."""

    def load(room, kind="qwen3_moe", flags=None, name="packed", dtype="float32", **settings):
        small_models.save(kind, source := tmp_path / "floats", SHAPE | settings.pop("shape", {}))
        for file in source.glob("tokenizer*"):  # which GGUF has no form for
            file.unlink()
        options = {"dtype": dtype}
        if flags is None:
            options["quantization_config"] = hf.FewbitsConfig(**settings)
        else:
            assert main(["quantize", str(source), str(tmp_path / name), *flags]) == 0
            source = tmp_path / name
        if settings.get("is_saved_again"):
            hf.from_pretrained(source, **options).save_pretrained(source := tmp_path / "again")
        whole = hf.from_pretrained(source, device_map=torch_device, **options)
        experts = sum(p.nbytes for p in whole.parameters() if p.ndim == 3)
        rest = whole.get_memory_footprint() - experts - whole.get_input_embeddings().weight.nbytes
        limit = int(rest + room * experts / LAYERS)
        options["max_memory"] = {"cpu": limit} if torch_device == "cpu" else {0: limit}
        return hf.from_pretrained(source, device_map="auto", **options), whole

    return load


def long_ids(torch, device):
    return torch.randint(3, 128, (2, 96), generator=torch.manual_seed(0)).to(device)


def streamed(fetches):
    return sum(not call.kwargs["offsets"] for call in fetches.call_args_list)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "nested": True, "embeddings": True},
        {"kind": "gpt_oss", "format": "mxfp4"},
        {"kind": "gpt_oss", "dtype": "bfloat16"},
        {"kind": "qwen2_moe", "nested": True},  # whose runs of scales cross experts
        {"flags": ["--format", "fp8", "--experts"]},
        {"flags": ["--format", "int3", "--experts"], "kind": "mixtral"},
        {"layers": {"experts": {"format": "trellis", "bits": 2}}, "shape": FEW},
        {
            "layers": {"experts": {"format": "trellis", "bits": 2}},
            "shape": FEW,
            "dtype": "bfloat16",
        },
        {"format": "fp8", "activations": "int8", "dtype": "bfloat16"},
        {"flags": ["--format", "int3", "--experts"], "kind": "mixtral", "dtype": "bfloat16"},
        {
            "flags": ["--format", "q4_0"],
            "name": "model.gguf",
            "kind": "mixtral",
            "dtype": "bfloat16",
        },
    ],
    ids=str,
)
def test_it_computes_what_the_whole_model_does(torch, hf, pair, fetches, torch_device, options):
    model, whole = pair(3.3, **options)
    text = hf.explain(model)
    assert f"Pinned: the experts of {LAYERS} layers, model.embed_tokens." in text
    assert "of those experts are cached" in text
    assert {str(p.device) for p in model.parameters()} == {torch_device}
    for ids in (long_ids(torch, torch_device), long_ids(torch, torch_device)[:1, :3]):
        fetches.reset_mock()
        with torch.no_grad():
            assert distance(model(ids).logits.float(), whole(ids).logits.float()) < 1e-5
        assert streamed(fetches) == 2 * LAYERS * (ids.numel() > 3)
        assert fetches.called


def test_another_kernel_for_fewer_experts_is_as_close(torch, pair, on_gpu, torch_device):
    """Trellis codes have kernels that round at different points."""
    model, whole = pair(3.3, dtype="bfloat16", layers={"experts": {"format": "trellis", "bits": 2}})
    torch.manual_seed(0)
    experts = [each.model.layers[0].mlp.experts for each in (model, whole)]
    x, weights = (torch.randn(3, n, dtype=torch.bfloat16, device=torch_device) for n in (128, 2))
    chosen = torch.randperm(16, device=torch_device)[:6].view(3, 2)
    exact = experts[1](x.float(), chosen, weights.float())
    found, usual = (distance(each(x, chosen, weights).float(), exact) for each in experts)
    assert found < 1.5 * usual < 0.02


@pytest.mark.parametrize("format", sorted({*CATALOG, "trellis"} - {"int8"}))
def test_every_format_is_fetched(torch, fetches, torch_device, error, monkeypatch, format):
    """Places that no expert comes to are left as NaN, and some rows have no expert."""
    from fewbits._ops.products import Product
    from fewbits.torch import _fetching, _functions, _parts, _pinned

    def spoilt(stack, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype, device=stack.device)
        tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    monkeypatch.setattr(_fetching.Stack, "_empty", spoilt)
    shape, dtype = (12, 256, 512), _dtypes.named("bfloat16")
    layout = of_trellis(3, shape, dtype) if format == "trellis" else Layout(format, shape, dtype)
    q = _tensor.from_parts(layout, random_parts(layout))
    on_host, device = _parts.from_tensor(q), torch.device(torch_device)
    whole = on_host._replace(parts=[part.to(device) for part in on_host.parts])
    layers = [
        on_host._replace(parts=[_pinned.copy_of(part.clone(), device) for part in on_host.parts])
        for _ in range(3)
    ]
    _fetching.register([[each] for each in layers], int(2.5 * layout.nbytes))
    torch.manual_seed(0)
    for rows, backward in itertools.product((2, 5, 40, 3, 400), (False, True)):
        offsets = torch.randint(rows, (13,), dtype=torch.int32).sort().values.to(device)
        offsets[0], offsets[-2:] = 0, rows - 1
        x = torch.randn(rows, shape[2 - backward], dtype=torch.bfloat16, device=device)
        expected, *found = (
            _functions.multiply(x, each, None, Product(backward, True), offsets).float()
            for each in (whole, *layers)
        )
        assert max(error(each, expected) for each in found) < 4e-3, (rows, backward)
    assert fetches.call_count - streamed(fetches) == 8 * len(layers)


@pytest.mark.parametrize("room", [0.02, 0.5, 1.1, 3.3])
def test_it_generates_from_a_record(torch, hf, pair, fetches, torch_device, room):
    model, whole = pair(room)
    for length in (5, 96, 90, 7):
        inputs = {"input_ids": long_ids(torch, torch_device)[:, :length]}
        generation.compare(model, whole, inputs, min_new_tokens=12)
    text = hf.explain(model)
    assert ("CUDA graph" in text) == (torch_device != "cpu")
    assert ("no room for a layer's experts" in text) == (room < 1) == (not streamed(fetches))
    assert fetches.called == (room > 0.1)


@pytest.mark.parametrize(
    ("checkpointing", "room", "kept"),
    [(False, 3.3, 4), (True, 3.3, 4), (True, 1.9, 3), (True, 1.1, 2)],
)
def test_lora_trains(torch, peft, pair, fetches, torch_device, error, checkpointing, room, kept):
    gradients, ids = [], long_ids(torch, torch_device)
    for base in pair(room):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=["q_proj"], target_parameters=["down_proj"], init_lora_weights=False
        )
        if checkpointing:
            base.gradient_checkpointing_enable()
        model = peft.get_peft_model(base, config).train()
        for _ in range(3):
            fetches.reset_mock()
            model(ids, labels=ids, use_cache=False).loss.backward()
        if not gradients:  # each way, but for the stacks that are kept where it turns
            assert streamed(fetches) == 2 * (2 * LAYERS - kept)
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert error(*gradients) < 1e-4


@pytest.mark.filterwarnings("ignore")
def test_trainer_leaves_the_experts_pinned(
    torch, transformers, hf, peft, pair, torch_device, tmp_path
):
    if torch_device == "cpu" and torch.cuda.is_available():
        pytest.skip("Trainer would take the GPU")
    examples = [{"input_ids": row, "labels": row} for row in long_ids(torch, "cpu")]
    options = {"max_steps": 3, "learning_rate": 0.01, "save_strategy": "no", "disable_tqdm": True}
    losses, texts = [], []
    for base in pair(3.3, dtype="bfloat16"):
        torch.manual_seed(0)
        base = peft.prepare_model_for_kbit_training(base)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
        arguments = transformers.TrainingArguments(tmp_path / "run", **options)
        losses.append(transformers.Trainer(model, arguments, train_dataset=examples).train()[1])
        texts.append(hf.explain(model))
    assert f"Pinned: the experts of {LAYERS} layers." in texts[0]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_streams_share_the_cache(torch, pair, on_gpu, torch_device):
    experts, whole = (each.model.layers[0].mlp.experts for each in pair(3.3))
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    calls = [
        (torch.randn(rows, 128), torch.randint(16, (rows, 2)), torch.rand(rows, 2))
        for rows in (1, 2, 200, 3, 1) * 12
    ]
    calls = [[each.to(torch_device) for each in call] for call in calls]
    expected = [whole(*call) for call in calls]
    torch.cuda.synchronize()
    for stream in streams:  # so that their queues start together
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
    for index, call in enumerate(calls):
        with torch.cuda.stream(streams[index % 3]):
            results.append(experts(*call))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_room_for_prompts_serves_decoding(torch, hf, pair, torch_device, is_trained):
    """The last layers' experts are wiped from the host once they have come."""
    model, whole = pair(3.01)
    assert "75% of those experts are cached" in hf.explain(model)
    ids = long_ids(torch, torch_device)
    inputs = {"input_ids": ids[:1, :3]}
    if is_trained:
        model(ids, labels=ids).loss.backward()
    generation.compare(model, whole, inputs)
    logits(model)
    for layer in model.model.layers[-2:]:
        for weight in layer.mlp.experts.parameters():
            weight.codes.zero_()
    generation.compare(model, whole, inputs)


def test_a_graph_replays_while_prompts_take_that_room(torch, pair, on_gpu, torch_device):
    shape = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 32}
    model, whole = pair(2.5, shape=shape, dtype="bfloat16")
    layers = [layer.mlp.experts for layer in model.model.layers]

    def call(rows):
        x, weights = (torch.randn(rows, n, dtype=torch.bfloat16) for n in (512, 2))
        return [each.to(torch_device) for each in (x, torch.randint(32, (rows, 2)), weights)]

    few, many, side = call(12), call(512), torch.cuda.Stream()
    expected = torch.stack([each(*few) for each in layers])
    wrong = torch.zeros((), dtype=torch.int64, device=torch_device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        wrong += (torch.stack([each(*few) for each in layers]) != expected).sum()
    results = []
    for _ in range(60):
        with torch.cuda.stream(side):
            for _ in range(8):
                graph.replay()
        results.append([each(*many) for each in layers])
    torch.cuda.synchronize()
    assert wrong == 0
    once = [layer.mlp.experts(*many) for layer in whole.model.layers]
    torch.testing.assert_close(results, [once] * len(results))


def test_new_weights_reach_the_cache(torch, pair, tmp_path, hf, torch_device):
    model, whole = pair(3.3)
    ids = long_ids(torch, torch_device)
    model.save_pretrained(tmp_path / "saved")
    assert distance(logits(hf.from_pretrained(tmp_path / "saved")), logits(whole)) < 1e-3
    state = {k: v * 3 if k.endswith("proj.absmax") else v for k, v in whole.state_dict().items()}
    with torch.no_grad():
        before = model(ids).logits
        for each in (model, whole):
            each.load_state_dict(state)
        assert distance(model(ids).logits, whole(ids).logits) < 1e-5
        assert distance(before, whole(ids).logits) > 0.01
    assert distance(logits(model), logits(whole)) < 1e-5
    assert "Pinned" in hf.explain(model)


def test_its_memory_goes_with_it(torch, pair, torch_device):
    from fewbits.torch import _fetching, _pinned

    gc.collect()
    before = len(_fetching._stacks), len(_pinned._storages)
    model, _ = pair(3.3)
    model.generate(long_ids(torch, torch_device), max_new_tokens=4)
    assert len(_fetching._stacks) == before[0] + 2 * LAYERS
    del model
    gc.collect()
    assert (len(_fetching._stacks), len(_pinned._storages)) == before


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_each_weight_of_a_mix_is_planned_by_its_own_size(pair, is_saved_again):
    from fewbits.torch import _fetching

    options = {"name": "mix.gguf", "shape": {"hidden_size": 256, "intermediate_size": 256}}
    with mock.patch.object(_fetching, "register", side_effect=_fetching.register) as spy:
        _, whole = pair(3, "mixtral", [], is_saved_again=is_saved_again, **options)
    experts = sum(p.nbytes for p in whole.parameters() if p.ndim == 3)
    assert spy.call_args.args[1] == pytest.approx(3 * experts / LAYERS, rel=0.005)


@pytest.mark.filterwarnings("ignore:.*the experts stay floats")
def test_experts_that_stay_floats_are_pinned_too(torch, hf, pair, torch_device):
    model, whole = pair(0.5, format="int8", dtype="bfloat16")
    text = hf.explain(model)
    assert f"Pinned: the experts of {LAYERS} layers, model.embed_tokens." in text
    assert "offloaded" not in text
    ids = long_ids(torch, torch_device)
    with torch.no_grad():
        assert distance(model(ids).logits.float(), whole(ids).logits.float()) < 1e-5
    assert model.generate(ids, max_new_tokens=6).equal(whole.generate(ids, max_new_tokens=6))


@pytest.mark.parametrize("is_packed", [False, True])
def test_loading_stays_within_max_memory(torch, hf, on_gpu, torch_device, tmp_path, is_packed):
    small_models.save("qwen3_moe", source := tmp_path / "floats", SHAPE | {"num_experts": 64})
    options = {"quantization_config": hf.FewbitsConfig()}
    if is_packed:
        hf.from_pretrained(source, **options).save_pretrained(source := tmp_path / "packed")
        options = {}
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, limit = torch.cuda.memory_allocated(), 3 * 2**20
    model = hf.from_pretrained(source, device_map="auto", max_memory={0: limit}, **options)
    assert torch.cuda.max_memory_allocated() - before < limit < model.get_memory_footprint() / 2


def test_only_the_table_goes_if_that_is_enough(hf, pair):
    model, whole = pair(LAYERS + 0.01)
    assert "Pinned: model.embed_tokens." in hf.explain(model)
    assert "weights" not in hf.explain(whole)
    assert distance(logits(model), logits(whole)) == 0


@pytest.mark.filterwarnings("ignore")
def test_dense_layers_that_do_not_fit_are_offloaded(torch, hf, on_gpu, torch_device, tmp_path):
    small_models.save("qwen3_moe", tmp_path, SHAPE | {"hidden_size": 256, "num_hidden_layers": 8})
    options = {"quantization_config": hf.FewbitsConfig()}
    whole = hf.from_pretrained(tmp_path, device_map=torch_device, **options)
    rest = sum(p.nbytes for p in whole.parameters() if p.ndim < 3)
    limits = {0: rest * 6 // 10, "cpu": 2**30}
    model = hf.from_pretrained(tmp_path, device_map="auto", max_memory=limits, **options)
    text = hf.explain(model)
    assert "Pinned: the experts of" in text
    assert "offloaded by accelerate" in text
    assert distance(logits(model), logits(whole)) < 1e-5


@pytest.mark.parametrize("granted", [0, 6])
def test_accelerate_takes_what_cannot_be_pinned(hf, pair, monkeypatch, granted):
    from fewbits.torch import _pinned

    allocate = _pinned._allocate

    def grudgingly(*arguments):
        if spy.call_count > granted:
            raise fb.BackendError("no more")
        return allocate(*arguments)

    monkeypatch.setattr(_pinned, "_allocate", spy := mock.Mock(side_effect=grudgingly))
    with pytest.warns(RuntimeWarning, match=r"pinned host memory was refused \(no more\)"):
        model, whole = pair(3.3)
    text = hf.explain(model)
    assert "offloaded by accelerate" in text
    assert "was refused" in text
    assert ("the experts of 1 layer" in text) == bool(granted)
    assert distance(logits(model), logits(whole)) < 1e-5
