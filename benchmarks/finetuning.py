"""The time and peak memory of a QLoRA step on a random Llama of 8B shape, through public calls.

    python benchmarks/finetuning.py
    python benchmarks/finetuning.py --contenders fewbits --model qwen3_5
    python benchmarks/finetuning.py --tiny --device cpu

Both contenders run the same PEFT code, which asks transformers for bitsandbytes; fewbits' is
started by `fewbits run`. The step has rank 16 on every linear layer, gradient checkpointing,
bfloat16 autocast and PyTorch's fused AdamW. "Prepared" calls prepare_model_for_kbit_training first.
Only fewbits runs the longest case, those with no logits, and those in other formats. "gptq" is int4
with zero points in blocks of 128. Q4_K has random codes.
"""

import functools
import gc
import statistics
import time

import contenders

CONTENDERS = ("fewbits", "bitsandbytes")
SHORT, LONG = (2, 512), (2, 2048)
FORMATS = {
    "gptq": {"format": "int4", "symmetric": False, "blocksize": 128},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "q4_k": {"format": "int4"},  # until its layers are replaced
}
# name: (shape of the batch, variant of the model, whether logits are kept)
CASES = {
    "2 x 512": (SHORT, "nf4", True),
    "2 x 2048": (LONG, "nf4", True),
    "1 x 65536": ((1, 65536), "nf4", True),
    "2 x 2048, no logits": (LONG, "nf4", False),
    "2 x 512, prepared": (SHORT, "prepared", True),
    "2 x 2048, prepared": (LONG, "prepared", True),
    **{
        f"{shape[0]} x {shape[1]}, {name}": (shape, name, True)
        for name in FORMATS
        for shape in (SHORT, LONG)
    },
}


def fill_randomly(model, format):
    import fewbits.hf
    import torch
    from fewbits import _dtypes, _tensor
    from fewbits._formats.layout import Layout
    from fewbits._formats.samples import random_parts
    from fewbits.torch import QuantizedLinear

    dtype = _dtypes.named("bfloat16")
    draw = functools.cache(lambda shape: random_parts(Layout(format, shape, dtype)))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            shape = (layer.out_features, layer.in_features)
            parts = {k: torch.tensor(v, device=model.device) for k, v in draw(shape).items()}
            q = _tensor.from_parts(Layout(format, shape, dtype), parts)
            model.set_submodule(name, QuantizedLinear(q))
    fewbits.hf.optimize(model)


def build(variant, contender, options):
    import peft

    is_prepared = variant == "prepared"
    if options.model in contenders.SHAPES:
        model = contenders.load(options.model, contender, options, **FORMATS.get(variant, {}))
    else:
        import fewbits.hf

        quantization = fewbits.hf.FewbitsConfig(**FORMATS.get(variant, {}))
        model = fewbits.hf.from_pretrained(
            options.model, quantization_config=quantization, device_map=options.device
        )
    if variant == "q4_k":
        fill_randomly(model, variant)
    checkpointing = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    if is_prepared:
        model = peft.prepare_model_for_kbit_training(model, **checkpointing)
    else:
        model.gradient_checkpointing_enable(**checkpointing)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).train()


def stepper(model, shape):
    import torch

    tokens = torch.randint(3, 1000, shape, device=model.device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)

    def step():
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - start

    return step


def measure(model, shape, options):
    import torch

    on_gpu = model.device.type == "cuda"
    step = stepper(model, (shape[0], shape[1] // 64) if options.tiny else shape)
    step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    repeats = options.repeats if shape[1] <= LONG[1] else 1
    return {
        "ms": 1000 * statistics.median(step() for _ in range(repeats)),
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0,
    }


def contend(contender, options):
    model = built = None
    for case in options.cases:
        shape, variant, keeps_logits = CASES[case]
        is_usual = keeps_logits and shape[1] <= LONG[1]
        if contender != "fewbits" and not (is_usual and variant in ("nf4", "prepared")):
            continue
        if variant != built:
            built, model = variant, None
            gc.collect()
            model = build(variant, contender, options)
            contenders.round_activations(model, contender, options)
        if not keeps_logits:
            import fewbits.hf

            fewbits.hf.optimize(model, keep_logits=False)
        yield case, measure(model, shape, options)


if __name__ == "__main__":
    contenders.main(
        __doc__,
        CONTENDERS,
        CASES,
        contend,
        activations=contenders.ACTIVATIONS,
        model={
            "default": "llama",
            "help": "a type in contenders.SHAPES, or a checkpoint for fewbits",
        },
    )
