"""QLoRA under DDP and FSDP2."""

from pathlib import Path

from ranks import run_two


def test_two_ranks_train_save_and_resume(torch, need, tmp_path):
    need("accelerate")
    texts = run_two(torch, Path(__file__).with_name("qlora_ranks.py"), tmp_path)
    assert [text.count("passed ") for text in texts] == [8, 8]
