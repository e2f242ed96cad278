"""Speculative decoding on the CPU: SmolLM2-360M in NF4 repeats a page of code with a name changed.

    python benchmarks/cpu_drafts.py

A rate is the tokens after the first over the time after the first, the best of a few calls.
"""

import argparse
import inspect
import textwrap
import time

import fewbits.hf
from transformers import AutoTokenizer

MODEL, ASSISTANT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
REQUEST = "Repeat this code exactly, but rename `margin` to `shared`.\n\n```python\n{}```"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--no-assistant", action="store_true")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()

    def load(name):
        config = fewbits.hf.FewbitsConfig("nf4")
        return fewbits.hf.from_pretrained(name, quantization_config=config, dtype=options.dtype)

    model, tokenizer = load(MODEL), AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": REQUEST.format(inspect.getsource(textwrap.dedent))}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    calls = {"plain": {}, "prompt lookup": {"prompt_lookup_num_tokens": 7}}
    if not options.no_assistant:
        calls["assistant"] = {"assistant_model": load(ASSISTANT)}

    def timed(tokens, **more):
        times = []
        for _ in range(options.rounds):
            start = time.perf_counter()
            ids = model.generate(**inputs, max_new_tokens=tokens, **more)
            times.append(time.perf_counter() - start)
        return ids[0, inputs["input_ids"].shape[1] :].tolist(), min(times)

    (_, first), texts = timed(1), []
    print(f"{inputs['input_ids'].shape[1]} tokens of prompt take {first:.2f} s")
    for name, more in calls.items():
        ids, seconds = timed(options.tokens, **more)
        texts.append(ids)
        rate, verdict = (len(ids) - 1) / (seconds - first), "same" if ids == texts[0] else "other"
        print(f"{name:<14}{rate:7.1f} tokens/s; {len(ids)} tokens, the {verdict} text")
        print(" ", fewbits.hf.explain(model).splitlines()[-1])


if __name__ == "__main__":
    main()
