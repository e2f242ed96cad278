"""The time and peak GPU memory of `fewbits quantize --calibrate` on a random Llama of 8B shape.

    python benchmarks/calibration.py
    python benchmarks/calibration.py --tiny --device cpu

The model has the whole vocabulary but only some of the 32 layers. The text fills all 32 windows.
The estimate for 32 layers scales the whole time, so it counts starting, the embedding and the head
several times over. Memory does not grow with the layers, but for --size's activations of a window.
"""

import argparse
import contextlib
import io
import runpy
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import contenders
import tokenizers
import torch
import transformers

ALL_LAYERS = 32
CASES = ("nf4", "size", "trellis")


def save_model(folder, options):
    """Returns how many weights it has."""
    shape = contenders.SHAPES["llama"] | (contenders.TINY if options.tiny else {})
    config = transformers.LlamaConfig(**shape | {"num_hidden_layers": options.layers})
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    letters = tokenizers.models.BPE({chr(code): code for code in range(256)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def command(*arguments):
    """As `python -m fewbits`, in this process, whose memory PyTorch counts. Returns its output."""
    sys.argv = ["fewbits", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("fewbits", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    return output.getvalue()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    is_gpu = options.device != "cpu"
    with tempfile.TemporaryDirectory() as name:
        source, target, text = (Path(name) / part for part in ("floats", "quantized", "text"))
        count = save_model(source, options)
        text.write_text("\n".join(topics.values())[:36000], "utf-8")
        flags = {"nf4": [], "size": ["--size", f"{count * 5 // 8}B"]}
        flags["trellis"] = ["--format", "trellis", "--bits", 3]
        for case in options.cases:
            if is_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(options.device)
            start = time.perf_counter()
            calibration = ["--calibrate", text, "--device", options.device, *flags[case]]
            report = command("quantize", source, target, "--force", *calibration)
            seconds = time.perf_counter() - start
            print(report.splitlines()[0])
            minutes = seconds * ALL_LAYERS / options.layers / 60
            line = f"{case}: {seconds:.1f} s, so at most {minutes:.1f} min for {ALL_LAYERS} layers"
            if is_gpu:
                peaks = torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved
                allocated, reserved = (peak(options.device) / 1e9 for peak in peaks)
                line += f"; peak {allocated:.2f} GB allocated, {reserved:.2f} GB reserved"
            print(line, flush=True)


if __name__ == "__main__":
    main()
