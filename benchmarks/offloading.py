"""A random Qwen3.5-MoE of 12 layers with its experts in host memory, through public calls only.

    python benchmarks/offloading.py

Each case limits the card by `max_memory`. Rates are as in generation.py, and the step is that of
finetuning.py. Every call has a new prompt. Greedy search may repeat itself, which would flatter
the cache of experts, so the model is also sampled.
It needs about 30 GB on the GPU, for the floats.
"""

import gc
import time

import contenders
import finetuning

KIND = "qwen3_5_moe_text"
# The rest of the model takes 1.18 GiB, two layers' experts 0.84, and all of them 5.06.
CASES = {
    "on the card": None,
    "half cached": "3.71GiB",
    "two layers cached": "2.04GiB",
    "none cached": "1.3GiB",
}
LONG, SHORT, PROMPT = 72, 8, 2048


def generation(model, repeats):
    import torch

    def seconds(length, tokens, **more):
        times = []
        for _ in range(repeats):
            ids = torch.randint(3, model.config.vocab_size, (1, length), device=model.device)
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            start = time.perf_counter()
            model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **more).cpu()
            times.append(time.perf_counter() - start)
        return min(times)

    def rate(**more):
        return (LONG - SHORT) / (seconds(128, LONG, **more) - seconds(128, SHORT, **more))

    return {
        "greedy tokens/s": rate(do_sample=False),
        "sampled tokens/s": rate(do_sample=True),
        "ms for 128 tokens": 1000 * seconds(128, 1),
        f"ms for {PROMPT}": 1000 * seconds(PROMPT, 1),
    }


def lora_step(model, options):
    import peft

    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return finetuning.measure(peft.get_peft_model(model, config).train(), finetuning.LONG, options)


def contend(contender, options):
    import torch

    ids, expected = torch.arange(3, 3 + PROMPT, device=options.device)[None], None
    for case in options.cases:
        placing = CASES[case] and {"device_map": "auto", "max_memory": {0: CASES[case]}}
        model = contenders.load(KIND, contender, options, placing)
        with torch.no_grad():
            logits = model(ids, logits_to_keep=16).logits.float()
        expected = logits if expected is None else expected
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        results = generation(model, options.repeats)
        results["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
        results["logits' distance"] = float((logits - expected).norm() / expected.norm())
        yield case, results
        yield f"{case}, LoRA", lora_step(model, options)
        del model
        gc.collect()


if __name__ == "__main__":
    contenders.main(__doc__, ("fewbits",), CASES, contend)
