"""Show the hardware and the libraries, say which are in use and why, and test them."""

from __future__ import annotations

import argparse
import json
import os
import platform
from typing import Any

import numpy as np

import fewbits as fb
from fewbits import _devices, _loader
from fewbits._loader import candidates, library

_SELF_TEST_TOLERANCE = 2e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    facts = gather()
    text = json.dumps(facts, indent=2) if options.json else "\n".join(_lines(facts))
    print(text.encode("ascii", "backslashreplace").decode())
    failed = any(device["self_test"] not in ("passed", None) for device in facts["devices"])
    return int(failed)


def cpu_name() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            return next(line.partition(":")[2].strip() for line in file if "model name" in line)
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def hardware_of(device: str) -> str:
    if device == _devices.CPU:
        return f"{cpu_name()}, {_threads()} threads"
    driver = candidates.DRIVERS[_devices.family(device)].driver()
    return str(driver.gpus[_devices.ordinal(device)].name)


def gather() -> dict[str, Any]:
    devices = [_device(_devices.CPU, _cpu_facts())]
    drivers = {}
    for family, module in candidates.DRIVERS.items():
        try:
            version, gpus = module.driver()
        except fb.BackendError as error:
            drivers[family] = {"version": None, "reason": str(error)}
            continue
        drivers[family] = {"version": ".".join(map(str, version)), "reason": None}
        for ordinal, gpu in enumerate(gpus):
            facts = {"name": gpu.name, "architecture": gpu.architecture, "memory": gpu.memory}
            devices.append(_device(f"{family}:{ordinal}", facts))
    devices[0]["threads"] = _threads()
    return {
        "version": fb.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith("FEWBITS_")},
        "drivers": drivers,
        "devices": devices,
        "backends": _backends(devices),
    }


def _cpu_facts() -> dict[str, Any]:
    usable = [found for found in candidates.for_device(_devices.CPU) if found.backend]
    features = library.open_library(usable[0].path)[1]["features"] if usable else []
    return {"name": cpu_name(), "architecture": platform.machine(), "features": features}


def _threads() -> int | None:
    backend = list(candidates.for_device(_devices.CPU))[-1].backend
    return backend.lib.fb_get_num_threads() if backend else None


def _device(device: str, facts: dict[str, Any]) -> dict[str, Any]:
    try:
        name = _loader.backend_for(device).name
    except fb.BackendError as error:
        outcome = {"backend": None, "reason": str(error), "self_test": None}
    else:
        outcome = {"backend": name, "reason": None, "self_test": _self_test(device)}
    return {"device": device, **facts, **outcome}


def _self_test(device: str) -> str:
    w = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    try:
        q = fb.quantize(fb.to_device(w, device))
        decoded = np.asarray(fb.dequantize(q), np.float64)
        y = np.asarray(fb.linear(fb.to_device(w[:3], device), q))
    except fb.FewbitsError as error:
        return f"failed: {error}"
    expected = w[:3] @ decoded.T
    if not np.linalg.norm(decoded - w) < 0.1 * np.linalg.norm(w):
        return "failed: a weight does not survive quantization"
    if not np.linalg.norm(y - expected) < _SELF_TEST_TOLERANCE * np.linalg.norm(expected):
        return "failed: a product is wrong"
    return "passed"


def _backends(devices: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for found in candidates.everything():
        serves = [device["device"] for device in devices if device["backend"] == found.name]
        reason = found.reason
        if found.backend and not serves:
            is_cpu = found.backend.device == _devices.CPU
            best = next(c for c in candidates.for_device(found.backend.device) if c.backend)
            better = f"{best.name} is {'faster' if is_cpu else 'newer'}"
            in_use = any(device["backend"] == best.name for device in devices)
            reason = better if in_use else "the FEWBITS_ variables rule it out"
        facts = {"name": found.name, "available": found.backend is not None, "chosen_for": serves}
        rows.append({**facts, "reason": reason, "path": found.path})
    return rows


def _lines(facts: dict[str, Any]) -> list[str]:
    lines = [f"fewbits {facts['version']}, Python {facts['python']}, {facts['platform']}"]
    lines += [f"{name}={value!r}" for name, value in facts["environment"].items()]
    lines += ["", "Devices"]
    for device in facts["devices"]:
        details = [device["name"], device["architecture"]]
        if "memory" in device:
            details.append(f"{device['memory'] / 2**30:.0f} GiB")
        elif device["threads"]:
            details += [f"{device['threads']} threads", " ".join(device["features"])]
        lines.append(f"  {device['device']:<12}{', '.join(filter(None, details))}")
        outcome = f"runs on {device['backend']}; self-test {device['self_test']}"
        lines.append(f"  {'':<12}{device['reason'] or outcome}")
    lines += ["", "Drivers"]
    for family, driver in facts["drivers"].items():
        role = "SYCL runtime" if family == "xpu" else "supports toolkits up to"
        status = driver["reason"] or f"{role} {driver['version']}"
        lines.append(f"  {family:<12}{status}")
    lines += ["", "Backends"]
    for backend in facts["backends"]:
        verdict = "can run, but" if backend["available"] else "cannot run:"
        status = f"{verdict} {backend['reason']}"
        if backend["chosen_for"]:
            status = f"chosen for {', '.join(backend['chosen_for'])}, as the best that is allowed"
        lines.append(f"  {backend['name']:<12}{status}")
    return lines
