"""DDP and FSDP2 on two gloo ranks, over the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_two_ranks_run_save_and_resume(torch, tmp_path):
    if not torch.distributed.is_available() or torch.__version__ < "2.6":
        pytest.skip("needs torch.distributed.fsdp.fully_shard")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    script, logs = Path(__file__).with_name("two_ranks.py"), [tmp_path / "0", tmp_path / "1"]
    ranks = []
    try:
        for log in logs:
            with log.open("w") as output:
                command = [sys.executable, script, log.name, tmp_path]
                ranks.append(
                    subprocess.Popen(command, env=environment, stdout=output, stderr=output)
                )
        codes = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(texts)
    assert [text.count("passed:") for text in texts] == [5, 5]
