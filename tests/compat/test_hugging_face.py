"""transformers, PEFT and accelerate over fewbits, in a process of their own."""

import os
import pathlib

import pytest
from children import run

HERE = pathlib.Path(__file__).parent
CHECKS = (
    "loads_and_saves",
    "reads_what_quantize_model_saves",
    "trains_and_resumes",
    "merges",
    "other_methods_get_values",
    "a_quantized_head_gives_values",
    "accelerate_offloads",
)


def run_program(folder, device):
    path = os.pathsep.join(filter(None, [str(HERE.parent / "support"), os.getenv("PYTHONPATH")]))
    command = ["-m", "fewbits", "run", HERE / "hugging_face_program.py", folder, device]
    return run(*command, PYTHONPATH=path, OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")


@pytest.fixture(scope="module")
def on_cpu(peft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return folder, run_program(folder, "cpu")


@pytest.mark.parametrize("check", CHECKS)
def test_on_the_cpu(on_cpu, check):
    assert f"passed {check}\n" in on_cpu[1].stdout, on_cpu[1].stderr[-6000:]


def test_on_a_gpu(peft, on_gpu, tmp_path):
    done = run_program(tmp_path, "cuda:0")
    assert done.stdout.count("passed ") == len(CHECKS), done.stderr[-6000:]


@pytest.mark.parametrize("format", ["nf4", "nested-fp4", "storage", "int8"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bitsandbytes_reads_the_checkpoints(
    torch, transformers, bnb, on_cpu, error, family, format
):
    folder = on_cpu[0] / f"{family}-{format}"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert any(isinstance(m, (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)) for m in model.modules())
    found = model(torch.arange(32).view(2, 16)).logits
    assert error(found, torch.load(folder / "logits.pt")) < 2e-2
