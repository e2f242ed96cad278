"""Runs a script as two gloo ranks, over the loopback interface."""

import datetime
import os
import subprocess
import sys

import pytest


def run_two(torch, script, folder):
    """Runs `python script RANK folder` for each, and gives what they printed."""
    if not torch.distributed.is_available():
        pytest.skip("needs torch.distributed")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"OMP_NUM_THREADS": "1", "FEWBITS_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    paths = os.path.dirname(__file__), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    logs, ranks = [folder / "log0", folder / "log1"], []
    try:
        for number, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, script, str(number), folder]
                ranks.append(
                    subprocess.Popen(command, env=environment, stdout=output, stderr=output)
                )
        codes = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(texts)
    return texts


def run_checks(*checks):
    """For such a script. It prints each check that passes."""
    import torch.distributed as dist

    rank, store, timeout = (
        int(sys.argv[1]),
        f"file://{sys.argv[2]}/store",
        datetime.timedelta(0, 120),
    )
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    for check in checks:
        check()
        print("passed", check.__name__, flush=True)
    dist.destroy_process_group()
