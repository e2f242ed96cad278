"""The loss runs in chunks, and logits are computed when they are read. No program can tell."""

import concurrent.futures
import copy
import functools
import gc
import io
import weakref

import generation
import pytest
import training
from training import assert_alike, batch, step

HEAD = {"target_modules": ["q_proj", "lm_head"]}


@pytest.fixture(autouse=True)
def _without_records(hf, monkeypatch):
    """So that in a Gemma only the head differs from the plain path's, even in its rounding."""
    training.use_no_records(monkeypatch)


@pytest.fixture
def rows(hf, monkeypatch):
    return training.use_small_chunks(monkeypatch)


def quantize_head(model):
    import fewbits
    import fewbits.torch

    model.lm_head = fewbits.torch.QuantizedLinear(fewbits.quantize(model.lm_head.weight.detach()))
    return model


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "more"),
    [
        pytest.param("llama", {}, {}, id="plain"),
        pytest.param("gemma2", {}, {}, id="soft cap"),
        pytest.param("granite", {}, {"num_items_in_batch": 50}, id="scaled and counted"),
        pytest.param("qwen3-moe", {}, {"output_router_logits": True}, id="router"),
        pytest.param("llama", HEAD | {"lora_dropout": 0.3}, {}, id="adapter"),
        pytest.param("llama", HEAD | {"prepare": quantize_head}, {}, id="quantized"),
        pytest.param("llama", HEAD | {"use_dora": True}, {}, id="dora"),
        pytest.param("llama", {"modules_to_save": ["lm_head"]}, {}, id="trained"),
    ],
)
def test_the_loss_in_chunks(hf, tuned, error, rows, name, options, more, keep_logits):
    fast, plain = tuned(name, **options)
    if not keep_logits:
        assert hf.optimize(fast, keep_logits=False) is fast
    assert_alike(error, step(fast, **more), step(plain, **more))
    if options.get("use_dora"):  # it also takes the norm of its weight through lora_B
        rows[:] = [each for each in rows if each != 128]
    if "modules_to_save" in options and keep_logits:  # 38 tokens weigh less than a copy of the head
        assert not rows
    else:
        assert max(rows) == 5
    assert "The loss is computed in chunks" in hf.explain(fast)


def test_the_head_runs_once_for_a_token(tuned, rows):
    step(tuned()[0])
    assert sum(rows) == 2 * 19


def test_no_logits_are_returned_if_none_are_wanted(hf, tuned, error, rows, torch_device):
    (fast, plain), inputs = tuned("gemma2"), batch(torch_device)
    hf.optimize(fast, keep_logits=False)
    assert fast(**inputs).logits is None
    assert fast(**inputs, return_dict=False)[1] is None
    assert error(fast(inputs["input_ids"]).logits, plain(inputs["input_ids"]).logits) < 2e-3
    assert hf.optimize(fast)(**inputs).logits.shape == (2, 19, 256)
    with pytest.raises(ValueError, match="needs a causal language model"):
        hf.optimize(fast.get_base_model().model, keep_logits=False)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_dtypes_and_autocast(torch, tuned, error, rows, torch_device, name, autocasts):
    """Gemma's layers are the same on both paths, so only the loss can differ."""
    fast, plain = tuned("gemma2", "float32" if autocasts else name, **HEAD)
    dtype = getattr(torch, name) if autocasts and name != "float32" else None
    steps = [step(each, dtype, lambda output: output.loss * 1024) for each in (fast, plain)]
    assert_alike(error, *steps, {"float32": 1e-5, "bfloat16": 0.03, "float16": 4e-3}[name])
    assert max(rows) == 5
    with torch.autocast(fast.device.type, dtype, enabled=dtype is not None):
        found, expected = (each(**batch(torch_device)).logits for each in (fast, plain))
    assert found.dtype == expected.dtype
    assert torch.equal(found.float(), expected.float())


def _negated_by_a_function(torch, logits):
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    return Negate.apply(logits)


def _hooked(torch, logits):
    logits.register_hook(lambda gradient: gradient * 3)
    return logits


def _edited(torch, logits):
    before, view = logits * 2, logits[:, 1:]
    logits[:, 3] = 1
    logits /= 2
    return torch.cat([before[:, :1], view], 1)


USES = {
    "as they are": lambda torch, x: x,
    "tempered": lambda torch, x: x.float() / 0.7,
    "reordered": lambda torch, x: x[[1, 0]],
    "masked": lambda torch, x: x[torch.ones(2, 19, dtype=torch.bool, device=x.device)],
    "fewer words": lambda torch, x: x[..., :200].contiguous(),
    "partly detached": lambda torch, x: x + x.detach(),
    "normalized": lambda torch, x: x.log_softmax(-1),
    "with a dimension more": lambda torch, x: x.clone().unsqueeze_(0),
    "custom function": _negated_by_a_function,
    "hook": _hooked,
    "edited": _edited,
}


@pytest.mark.parametrize("use", USES)
def test_a_loss_of_ones_own(torch, tuned, error, rows, torch_device, use):
    def loss_of(output):
        logits = USES[use](torch, output.logits)
        logits = logits.reshape(38, -1)[1:]
        targets = torch.arange(37, device=torch_device)
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        smooth = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.2)
        return output.loss + losses.square().mean() + smooth

    assert_alike(error, *(step(each, None, loss_of) for each in tuned("granite", **HEAD)), 1e-4)
    assert (max(rows) == 5) == (list(USES).index(use) < 5)


def test_logits_are_read_in_any_way(torch, tuned, rows, torch_device):
    found, expected = (each(**batch(torch_device)).logits for each in tuned("gemma2"))
    assert (found.shape, found.device, found.requires_grad) == (
        expected.shape,
        expected.device,
        True,
    )
    assert max(rows) == 5
    assert found.tolist() == expected.tolist()
    assert type(found.detach()) is type(found.argmax(-1)) is torch.Tensor
    assert repr(found).startswith("tensor([[[")
    with pytest.raises(RuntimeError, match="requires grad"):
        found.cpu().numpy()
    torch.save(found, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), expected)
    assert rows.count(38) == 1


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_evaluation(torch, tuned, rows, torch_device, mode):
    with getattr(torch, mode)():
        found, expected = (each.eval()(**batch(torch_device)) for each in tuned("gemma2"))
        halves = found.logits[:, 1:].half()
        assert max(rows) == 5
        assert torch.equal(halves.argmax(-1), expected.logits[:, 1:].half().argmax(-1))
    torch.testing.assert_close(found.loss, expected.loss)
    assert torch.equal(copy.deepcopy(found.logits), expected.logits)
    assert (found.logits.cpu().numpy() == expected.logits.cpu().numpy()).all()


@pytest.mark.parametrize(
    "options", [HEAD | {"lora_dropout": 0.5}, {"modules_to_save": ["lm_head"]}]
)
def test_logits_that_are_read_late_are_those_of_the_call(torch, tuned, rows, torch_device, options):
    ids, found = generation.prompt(torch_device, 2, 70)["input_ids"], []
    for model in tuned("gemma2", **options):
        torch.manual_seed(0)
        output = model(ids, labels=ids, output_hidden_states=True)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        output.hidden_states[-1].detach().zero_()
        with model.half().disable_adapter():
            found.append(output.logits.detach())
    assert torch.equal(*found)
    assert set(rows) == {5, 140}


def test_the_gradient_of_the_logits(torch, tuned, error, rows, torch_device):
    found = []
    for model in tuned("gemma2"):
        first, second = model(**batch(torch_device)), model(**batch(torch_device))
        first.logits.retain_grad()
        first.loss.backward()
        found.append(
            torch.stack([first.logits.grad, *torch.autograd.grad(second.loss, second.logits)])
        )
    assert error(*found) < 1e-5


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda head: head.weight.mul_(2), id="in place"),
        pytest.param(lambda head: head.weight.data[7].zero_(), id="a row of its data"),
        pytest.param(lambda head: head.weight.data[:, 7].zero_(), id="a column of its data"),
        pytest.param(lambda head: head.merge(), id="a merge"),
    ],
)
def test_an_edit_of_a_frozen_head_is_noticed(torch, tuned, rows, torch_device, edit):
    logits = (model := tuned(**HEAD)[0])(**batch(torch_device)).logits
    edit(model.lm_head)
    with pytest.raises(RuntimeError, match="a frozen weight of the model's head has been modified"):
        logits[:, 1:].sum()


def test_all_labels_ignored(torch, tuned, rows, torch_device):
    found = step(tuned()[0], labels=torch.full((2, 19), -100, device=torch_device))
    assert found.pop("loss").isnan()
    assert not any(each.any() for each in found.values())


def test_gradients_of_gradients(torch, tuned, error, rows, torch_device):
    results = []
    for model in tuned("gemma2", **HEAD):
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        output = model(**batch(torch_device))
        loss = output.loss + output.logits.square().mean()
        first = torch.autograd.grad(loss, list(trained.values()), create_graph=True)
        sum(each.square().sum() for each in first).backward()
        results.append({name: p.grad for name, p in trained.items()})
    assert_alike(error, *results)


def test_a_whole_model_under_checkpointing(torch, tuned, error, rows, torch_device):
    results = []
    for model in tuned("gemma2"):
        run = functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
        run(**batch(torch_device), use_cache=False).loss.backward()
        results.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert_alike(error, *results)


def test_a_head_with_a_hook(hf, tuned, error, rows):
    fast, plain = tuned()
    for model in (fast, plain):
        model.lm_head.register_forward_hook(lambda _, __, y: -y)
    assert_alike(error, step(fast), step(plain))
    assert not rows
    assert "The loss needs all the logits: the head has a hook" in hf.explain(fast)
    assert_alike(error, step(hf.optimize(fast, keep_logits=False)), step(plain))
    assert max(rows) == 5
    assert len(fast.lm_head._forward_hooks) + len(fast.lm_head._forward_pre_hooks) == 1


def test_a_step_leaves_nothing_behind(tuned, rows, torch_device):
    model, inputs = tuned("gemma2")[0], []
    model.get_base_model().model.norm.register_forward_hook(
        lambda _, __, y: inputs.append(weakref.ref(y.untyped_storage()))
    )
    gc.disable()
    try:
        model(**batch(torch_device))
        (loss := model(**batch(torch_device)).loss).backward()
        assert [each() for each in inputs] == [None, None], loss
    finally:
        gc.enable()


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp and head"])
def test_distributed(hf, torch, peft, error, rows, monkeypatch, wrapper, keep_logits):
    from torch.distributed import fsdp

    masks, results = training.use_small_blocks(monkeypatch), []
    models = training.pair("cpu", "gemma2" if wrapper == "ddp" else "mistral")
    hf.optimize(models[0], keep_logits=keep_logits)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for model in models:
            if wrapper == "ddp":
                model = torch.nn.parallel.DistributedDataParallel(
                    model, find_unused_parameters=True
                )
            else:
                heads = [model.lm_head] if "head" in wrapper else []
                for each in (*model.get_base_model().model.layers, *heads, model):
                    fsdp.fully_shard(each, mesh=mesh)
            for _ in range(2):
                model(**batch("cpu")).loss.backward()
            found = {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
            results.append({n: getattr(g, "_local_tensor", g) for n, g in found.items()})
    finally:
        torch.distributed.destroy_process_group()
    assert_alike(error, *results)
    assert max(masks)[0] == 4
    assert max(rows, default=0) == (0 if keep_logits and wrapper != "ddp" else 5)


@pytest.mark.parametrize("head", ["cpu", "disk"])
def test_a_model_that_accelerate_dispatched(hf, torch, error, rows, tmp_path, head):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "disk", "lm_head": head}
    places |= {f"model.{name}": "cpu" for name in ("layers.1", "norm", "rotary_emb")}
    options = {"quantization_config": hf.FewbitsConfig(), "offload_folder": tmp_path}
    model = hf.from_pretrained(generation.folder_of("llama").name, device_map=places, **options)
    expected = generation.load("llama", optimized=False)(**batch("cpu"))
    found = model.requires_grad_(False)(**batch("cpu"))
    assert bool(rows) == (head == "cpu")
    assert max(rows, default=5) == 5
    assert max(error(found[name], expected[name]) for name in ("loss", "logits")) < 1e-4
    hf.optimize(model, keep_logits=False)
    assert error(model(**batch("cpu")).loss, expected.loss) < 1e-4
    assert rows[-2] == 5


def test_a_compiled_model(torch, tuned, error, rows):
    fast, plain = tuned("gemma2")
    fast.compile(backend="eager", fullgraph=True)
    assert_alike(error, step(fast), step(plain))


def test_threads(torch, tuned, error, rows, torch_device):
    fast, plain = tuned("gemma2")
    batches = [generation.prompt(torch_device, 2, 9 + n)["input_ids"] for n in range(12)]

    def run(model, ids):
        return model(ids, labels=ids if ids.shape[1] % 3 else None).logits.detach()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(functools.partial(run, fast), batches))
    assert all(error(y, run(plain, ids)) < 1e-5 for y, ids in zip(found, batches, strict=True))
