"""The time and peak memory of a step of TRL's GRPOTrainer, on a random Llama of 8B shape.

    python benchmarks/grpo.py
    python benchmarks/grpo.py --tiny --device cpu

Both contenders run the same code, as in finetuning.py. A step samples 8 completions of each of 2
prompts of 64 tokens, scores them without the adapter too, and trains rank 16 on every linear layer.
"""

import os
import statistics
import tempfile
import time

import contenders

CONTENDERS = ("fewbits", "bitsandbytes")
CASES = {"64 new tokens": 64, "256 new tokens": 256}
PROMPT, GROUP, BATCH, WARM_STEPS = 64, 8, 16, 2


def tokenizer_of(size):
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(size)}, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0", eos_token="2")


def measure(model, new_tokens, options, between=lambda step: None):
    """`between` is called before each step, outside its time."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    on_gpu, seconds = model.device.type == "cuda", []

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            between(len(seconds))
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_, **__):
            if on_gpu:
                torch.cuda.synchronize()
            seconds[-1] += time.perf_counter()

    prompts = [" ".join(map(str, row)) for row in torch.randint(3, 1000, (32, PROMPT)).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.GRPOConfig(
            folder,
            max_steps=WARM_STEPS + options.repeats,
            per_device_train_batch_size=BATCH,
            num_generations=GROUP,
            max_completion_length=new_tokens // (16 if options.tiny else 1),
            beta=0.02,
            bf16=True,
            use_cpu=not on_gpu,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trl.GRPOTrainer(
            model,
            reward_funcs=lambda completions, **_: [float(len(each)) for each in completions],
            args=settings,
            train_dataset=datasets.Dataset.from_list([{"prompt": each} for each in prompts]),
            processing_class=tokenizer_of(model.config.vocab_size),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Timer()],
        ).train()
    return {
        "ms": 1000 * statistics.median(seconds[WARM_STEPS:]),
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0,
    }


def contend(contender, options):
    for case in options.cases:
        yield case, measure(contenders.load("llama", contender, options), CASES[case], options)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer
    contenders.main(__doc__, CONTENDERS, CASES, contend)
