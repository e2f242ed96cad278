"""DDP and FSDP2 on two gloo ranks, over the loopback interface."""

from pathlib import Path

from ranks import run_two


def test_two_ranks_run_save_and_resume(torch, tmp_path):
    texts = run_two(torch, Path(__file__).with_name("two_ranks.py"), tmp_path)
    assert [text.count("passed ") for text in texts] == [5, 5]
