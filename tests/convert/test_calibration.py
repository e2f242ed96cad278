"""Calibration: error feedback, and running a model a layer at a time."""

import threading
import weakref

import fewbits as fb
import pytest
import small_models
from reference import gaussian
from small_models import TEXT, distance, logits, model_class


@pytest.fixture
def gptq(torch, need):
    return need("fewbits._calibration.gptq")


def fitted(gptq, w, x, format, **options):
    feedback = gptq.feedback((x.T @ x)[None], x.new_tensor([len(x)]))
    q = fb.quantize(w, format, method="search", importance=feedback.importance[0], **options)
    return gptq.rounded(q, w, lambda _: feedback)


@pytest.mark.parametrize(
    ("format", "options"),
    [("nf4", {}), ("fp4", {}), ("int4", {"symmetric": False}), ("mxfp4", {}), ("nvfp4", {})],
)
def test_error_feedback(torch, gptq, monkeypatch, format, options):
    # Flat blocks straddle rows, and the last byte is half full.
    cols = 131 if format in ("nf4", "fp4") else 130
    w = torch.from_numpy(gaussian((33, cols)))
    w[4:6] = 0
    x = torch.from_numpy(gaussian((2000, 20), seed=1) @ gaussian((20, cols), seed=2))
    x[:, 7] = 0

    def error(q):
        return float(((fb.dequantize(q) - w) @ x.T).norm())

    q = fitted(gptq, w, x, format, **options)
    assert error(q) < 0.5 * error(fb.quantize(w, format, method="search", **options))
    assert cols % 2 == 0 or q.codes[-1, 0] & 15 == (7 if format == "nf4" else 0)
    assert distance(fb.dequantize(q), w) < 0.2
    assert distance(fb.dequantize(fitted(gptq, w, 0 * x, format, **options)), w) < 0.12
    monkeypatch.setattr(gptq, "_CHUNK", 7 * cols)
    assert error(fitted(gptq, w, x, format, **options)) == pytest.approx(error(q), rel=0.02)


@pytest.mark.parametrize("format", ["int2", "int3", "q2_k", "q3_k", "q5_k", "q6_k"])
def test_narrow_codes_are_fitted_and_stay_narrow(torch, gptq, format):
    w = torch.from_numpy(gaussian((16, 256)))
    x = torch.from_numpy(gaussian((2000, 20), seed=1) @ gaussian((20, 256), seed=2))
    found, plain = fitted(gptq, w, x, format), fb.quantize(w, format, method="search")
    errors = [((fb.dequantize(q) - w) @ x.T).norm() for q in (found, plain)]
    assert errors[0] < 0.5 * errors[1]
    assert found._layout == plain._layout


@pytest.mark.parametrize("inputs_first", [False, True])
def test_each_expert_is_fitted_to_its_own_inputs(torch, gptq, monkeypatch, inputs_first):
    monkeypatch.setattr(gptq, "_CHUNK", 2 * 96 * 96)
    w = torch.from_numpy(gaussian((3, 64, 96)))
    x = torch.from_numpy(gaussian((3, 900, 9), seed=1) @ gaussian((3, 9, 96), seed=2))
    stored = w.mT.contiguous() if inputs_first else w
    plain = fb.quantize(stored)

    def feedback_of(part):
        return gptq.feedback((x.mT @ x)[part], torch.full((3,), 900)[part])

    def errors(q):
        difference = fb.dequantize(q) - stored
        return (x @ (difference if inputs_first else difference.mT)).norm(dim=(1, 2))

    assert (
        errors(gptq.rounded(plain, stored, feedback_of, inputs_first)) < errors(plain) / 2
    ).all()


def test_a_layer_is_fitted_to_what_the_quantized_ones_give_it(torch, need, tmp_path, monkeypatch):
    hf, inputs = need("fewbits.hf"), need("fewbits._calibration.fitting").Inputs
    measure, seen = inputs.measure, {}

    def noting(self, name, given):
        seen[name] = given[0][0]
        return measure(self, name, given)

    monkeypatch.setattr(inputs, "measure", noting)
    floats, ids = small_models.save("llama", tmp_path), small_models.token_ids()
    model = type(floats).from_pretrained(
        tmp_path, quantization_config=hf.FewbitsConfig(calibration=ids)
    )
    found = []
    for each in (floats, model.dequantize()):
        layer = each.model.layers[1].mlp.down_proj
        layer.register_forward_pre_hook(lambda _, given: found.append(given[0]))
        logits(each)
    exact, rough = (distance(seen["model.layers.1.mlp.down_proj.weight"], x) for x in found)
    assert rough < 1e-5 < 1e-2 < exact


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, "--nested") for kind in ("llama", "gpt2", "bert", "t5")),
        ("llama", "--format nvfp4"),
        ("qwen3_moe", "--experts"),
    ],
)
def test_it_lowers_the_error(run, transformers, torch_device, tmp_path, kind, flags):
    expected = logits(small_models.save(kind, tmp_path / "source"))
    (tmp_path / "text").write_text(TEXT[:999], "utf-16")
    command = ["quantize", tmp_path / "source", tmp_path / "q", "--force", *flags.split()]

    def error(*more):
        assert "without calibration" not in run(*command, *more)
        run("dequantize", tmp_path / "q", tmp_path / "back", "--force")
        return distance(logits(model_class(kind).from_pretrained(tmp_path / "back")), expected)

    calibrated = error("--calibrate", tmp_path / "text", "--device", torch_device)
    if "nvfp4" in flags:
        stored = fb.load(tmp_path / "q")
        names = (f"model.layers.1.self_attn.{n}_proj.weight_global_scale" for n in "qkv")
        assert len({stored[name].item() for name in names}) == 1
    assert calibrated < 0.9 * error("--method", "search")
    (tmp_path / "text").write_text("Too short.")
    run(*command, "--calibrate", tmp_path / "text", fails="10")


def test_few_weights_are_in_memory_at_once(run, torch, need, tmp_path, monkeypatch):
    skeleton, alive, counts = need("fewbits._convert.skeleton"), [], []
    read = skeleton.Skeleton.read

    def counted(*arguments):
        values = read(*arguments).clone()
        alive.append(weakref.ref(values.untyped_storage()))
        counts.append(sum(storage() is not None for storage in alive))
        return values

    monkeypatch.setattr(skeleton.Skeleton, "read", counted)
    small_models.save("llama", tmp_path / "in")
    (tmp_path / "text").write_text(TEXT[:600])
    run(
        "quantize",
        tmp_path / "in",
        tmp_path / "q",
        "--size",
        "70kB",
        "--calibrate",
        tmp_path / "text",
    )
    assert len(counts) > 50
    assert max(counts) <= 2


def test_a_failure_leaves_no_thread_or_file(run, torch, transformers, tmp_path):
    model = small_models.save("llama", tmp_path / "in")
    model.model.layers[1].input_layernorm.weight.data[3] = torch.inf
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "text").write_text(TEXT[:600])
    command = ["quantize", tmp_path / "in", tmp_path / "q", "--calibrate", tmp_path / "text"]
    run(*command, fails="the inputs of 'model.layers.1.self_attn.q_proj.weight' were not finite")
    assert not any("_work" in thread.name for thread in threading.enumerate())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "text"]


def test_ragged_samples_lose_no_token(torch, need):
    given = [[1, 2], [3, 4, 5], [6], [7, 8, 9], [10, 11]]
    batches = need("fewbits._calibration.samples").batches(given, torch.device("cpu"))
    assert [ids.tolist() for ids in batches] == [[[3, 4, 5], [7, 8, 9], [1, 2, 6]], [[10, 11]]]


@pytest.mark.parametrize(("is_python", "each"), [(False, 3000), (True, 3000), (False, 400_000)])
def test_windows_cover_the_whole_text(transformers, need, tmp_path, is_python, each):
    model = small_models.save("llama", tmp_path)
    fast = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = transformers.ByT5Tokenizer() if is_python else fast
    text = "".join(letter * each for letter in "abcdefgh")
    windows = need("fewbits._calibration.samples").windows(model, tokenizer, [text])
    assert len(windows) == 32
    assert max(map(len, windows)) == 512
    shown = [tokenizer.decode(ids, skip_special_tokens=True)[0] for ids in windows]
    assert all(3 <= shown.count(letter) <= 5 for letter in "abcdefgh")
    assert not is_python or {ids[-1] for ids in windows} == {tokenizer.eos_token_id}
