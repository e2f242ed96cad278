"""Tensor parallelism over one rank, which is all that NCCL allows on one GPU."""

import generation
import pytest


class _AsIfSeveral(int):
    """transformers leaves a model alone if its tp_size is 1."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return False

    def __gt__(self, other):
        return other <= 1


@pytest.fixture
def group(torch, transformers, torch_device, tmp_path, monkeypatch):
    if not hasattr(transformers.distributed.DistributedConfig, "ep_size"):
        pytest.skip("this transformers has another DistributedConfig")
    if torch_device == "cpu" and torch.cuda.is_available():
        pytest.skip("transformers would take the GPU")
    settings = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    for name, value in (
        settings | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ).items():
        monkeypatch.setenv(name, value)
    backend = "gloo" if torch_device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_its_step_is_recorded(torch, transformers, hf, group, torch_device, name):
    config = transformers.distributed.DistributedConfig(tp_size=1)
    config.tp_size = _AsIfSeveral(1)
    model = hf.from_pretrained(
        generation.folder_of(name).name,
        quantization_config=hf.FewbitsConfig(),
        distributed_config=config,
        dtype="float32",
    )
    assert any(hasattr(each, "device_mesh") for each in model.parameters())
    plain = generation.load(name, torch_device, optimized=False)
    for _ in range(2):
        generation.compare(model, plain, generation.prompt(torch_device, padding=2))
    assert "communicate" in generation.launches_of(model)
    assert ("CUDA graph" in hf.explain(model)) == (torch_device != "cpu")
