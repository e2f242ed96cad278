"""Devices are the strings "cpu", "cuda:0", "rocm:0" and "xpu:0"."""

from __future__ import annotations

import re
import sys

CPU = "cpu"
GPU_FAMILIES = ("cuda", "rocm", "xpu")

_GPU = re.compile(rf"({'|'.join(GPU_FAMILIES)})(?::([0-9]{{1,4}}))?")


def resolve(label: str, device: object) -> str:
    """Accepts a device's name or a torch.device. A family alone means its first device."""
    if type(device).__module__ == "torch" and type(device).__name__ == "device":
        device = _from_torch(device)
    if not isinstance(device, str):
        raise TypeError(f"{label} must be a name such as 'cpu' or 'cuda:0', not {device!r}")
    if device in (CPU, "cpu:0"):
        return CPU
    match = _GPU.fullmatch(device)
    if not match:
        raise ValueError(f"{label} is {device!r} but must be 'cpu', 'cuda:N', 'rocm:N' or 'xpu:N'")
    return f"{match[1]}:{int(match[2] or 0)}"


def _from_torch(device: object) -> str:
    torch = sys.modules["torch"]
    name = str(device)
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{torch.cuda.current_device()}"
    if name == "xpu" and torch.xpu.is_available():
        name = f"xpu:{torch.xpu.current_device()}"
    # PyTorch's ROCm builds call their devices cuda too.
    return name.replace("cuda", "rocm") if torch.version.hip else name


def family(device: str) -> str:
    return device.partition(":")[0]


def ordinal(device: str) -> int:
    return int(device.partition(":")[2] or 0)
