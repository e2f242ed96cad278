"""Tokens a second of `model.generate`, on random models of real shapes, through public calls only.

    python benchmarks/generation.py
    python benchmarks/generation.py --tiny --device cpu

Each contender has a process of its own. For the Llama and Gemma 2, the two in NF4 run the same
code, which asks transformers for bitsandbytes; fewbits' is started by `fewbits run`. For the rest
it uses FewbitsConfig, since bitsandbytes leaves experts as floats. The head stays in bfloat16.

A rate is of decoding alone: 64 x batch / (the time for 72 tokens - the time for 8), each the least
of a few calls. After the longest prompts, whose time varies by more, it is of 512 tokens. It needs
transformers, peft, bitsandbytes and about 45 GB on the GPU.
"""

import concurrent.futures
import contextlib
import time

import contenders

CONTENDERS = ("fewbits", "bitsandbytes", "bfloat16")
LONG, SHORT = 72, 8
AS_DICT = {"return_dict_in_generate": True}
TOP_P = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}
INT8_CACHE = {"cache_implementation": "quantized", "cache_config": {"backend": "fewbits"}}
# name: (model, batch, tokens of prompt, options of generate). Adapters come last, and stay.
CASES = {
    "batch 1": ("llama", 1, 128, {}),
    "static cache": ("llama", 1, 128, {"cache_implementation": "static", "disable_compile": True}),
    "batch 16": ("llama", 16, 128, {}),
    "2048 of context": ("llama", 1, 2048, {}),
    "8192 of context": ("llama", 1, 8192, {}),
    "top-p": ("llama", 1, 128, TOP_P),
    "top-k, top-p, penalty": ("llama", 1, 128, TOP_P | {"top_k": 50, "repetition_penalty": 1.1}),
    "batch 64, top-p": ("llama", 64, 128, TOP_P),
    "32,768 of context": ("llama", 1, 32768, {}),
    "32,768, 8-bit cache": ("llama", 1, 32768, INT8_CACHE),
    "hidden states": ("llama", 1, 128, {"output_hidden_states": True, **AS_DICT}),
    "4 beams": ("llama", 1, 128, {"num_beams": 4}),
    "lookup": ("llama", 1, 128, {"prompt_lookup_num_tokens": 7}),
    "lookup, all right": ("llama", 1, 128, {"prompt_lookup_num_tokens": 7}),
    "own loop": ("llama", 1, 128, {}),
    "4 threads": ("llama", 1, 128, {}),
    "generate_batch of 1": ("llama", 1, 128, {}),
    "generate_batch of 16": ("llama", 16, 128, {}),
    "generate_batch, long": ("llama", 16, 2048, {}),
    "adapters": ("llama", 1, 128, {}),
    "training mode": ("llama", 16, 128, {}),
    "Qwen3.5": ("qwen3_5", 1, 128, {}),
    "Qwen3-VL": ("qwen3_vl", 1, 128, {}),
    "Gemma 4": ("gemma4_text", 1, 128, {}),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", 1, 128, {}),
    "gpt-oss": ("gpt_oss", 1, 128, {}),
    "GLM-Flash": ("glm4_moe_lite", 1, 128, {}),
    "Qwen4-MoE": ("qwen4_moe_text", 1, 128, {}),
    "Qwen3-MoE": ("qwen3_moe", 1, 128, {}),
    "Gemma 2": ("gemma2", 1, 128, {}),
    "StarCoder2": ("starcoder2", 1, 128, {}),
    "Granite 4 H": ("granitemoehybrid", 1, 128, {}),
    "Qwen2.5": ("qwen2", 1, 128, {}),
    "Falcon-H1": ("falcon_h1", 1, 128, {}),
    "Jamba": ("jamba", 1, 128, {}),
    "Falcon Mamba": ("falcon_mamba", 1, 128, {}),
    "Gemma 3n": ("gemma3n_text", 1, 128, {}),
    "Whisper": ("whisper", 1, 128, {}),
    "Whisper, 4 beams": ("whisper", 1, 128, {"num_beams": 4}),
    "T5": ("t5", 1, 128, {}),
}


def own_loop(model, input_ids, tokens):
    import torch

    cache = None
    with torch.no_grad():
        for _ in range(tokens):
            outputs = model(input_ids, past_key_values=cache, use_cache=True)
            input_ids, cache = outputs.logits[:, -1:].argmax(-1), outputs.past_key_values
    return input_ids


def generate_batch(model, prompts):
    """The tokens and their rate. A manager is slow to start and to stop, so it gives the times."""
    import transformers

    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=LONG, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=256),
        record_timestamps=True,
    ).values()
    start = max(each.timestamps[SHORT - 1] for each in results)
    stamps = [stamp for each in results for stamp in each.timestamps if stamp > start]
    return [each.generated_tokens for each in results], len(stamps) / (max(stamps) - start)


@contextlib.contextmanager
def repeating(model):
    """With a head of zeros it repeats one token, for the same work. So the rate is a bound."""
    weight = model.get_output_embeddings().weight.data
    before = weight.clone()
    weight.zero_()
    yield
    weight.copy_(before)


def measure(model, case, options):
    import torch

    kind, batch, length, more = CASES[case]
    on_gpu = model.device.type == "cuda"
    prompt = torch.randint(3, 1000, (batch, length // 8 if options.tiny else length))
    if case.startswith("generate_batch"):
        calls = (generate_batch(model, prompt.tolist()) for _ in range(options.repeats))
        return {"tokens/s": max(rate for _, rate in calls)}
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    if kind == "whisper":
        inputs = {"input_features": torch.randn(batch, 80, 3000, dtype=torch.bfloat16)}
    inputs = {name: value.to(model.device) for name, value in inputs.items()}

    threads = 4 if case == "4 threads" else 1
    model.train(case == "training mode")

    def call(tokens):
        if case == "own loop":
            return own_loop(model, inputs["input_ids"], tokens).cpu()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(**inputs, **lengths, **({"do_sample": False} | more))[0].cpu()

    def seconds(tokens):
        start = time.perf_counter()
        if threads == 1:
            call(tokens)
        else:
            with concurrent.futures.ThreadPoolExecutor(threads) as pool:
                list(pool.map(call, [tokens] * threads))
        return time.perf_counter() - start

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    first = seconds(SHORT)
    more_tokens = (LONG - SHORT) * (8 if prompt.shape[1] > 8192 else 1)
    counts = SHORT + more_tokens, SHORT
    long, short = (min(seconds(n) for _ in range(options.repeats)) for n in counts)
    return {
        "tokens/s": more_tokens * batch * threads / (long - short),
        "first call, s": first,
        "first token, s": min(seconds(1) for _ in range(options.repeats)),
        "8 tokens, s": short,
        "peak GB": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0,
    }


def contend(contender, options):
    model = loaded = None
    for case in options.cases:
        if (kind := options.model or CASES[case][0]) != loaded:
            loaded, model = kind, None
            model = contenders.load(loaded, contender, options)
            contenders.round_activations(model, contender, options)
        if case == "adapters":
            import peft

            config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config).eval()
        with repeating(model) if case == "lookup, all right" else contextlib.nullcontext():
            yield case, measure(model, case, options)


if __name__ == "__main__":
    other = {"help": "a type of model, in place of each case's own"}
    contenders.main(
        __doc__, CONTENDERS, CASES, contend, model=other, activations=contenders.ACTIVATIONS
    )
