"""Runs a script as two gloo ranks under torchrun, over the loopback interface."""

import datetime
import os
import socket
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
    environment["HF_HUB_OFFLINE"] = "1"
    paths = os.path.dirname(__file__), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --redirects 3"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    command += ["--log-dir", folder / "logs", script, "${local_rank}", folder]
    with subprocess.Popen(command, env=environment) as launcher:
        try:
            code = launcher.wait(timeout=600)
        finally:
            launcher.terminate()  # which it passes on to the ranks
    texts = [
        "".join(log.read_text() for log in folder.glob(f"logs/*/attempt_0/{rank}/*.log"))
        for rank in range(2)
    ]
    assert code == 0, "\n".join(texts)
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
