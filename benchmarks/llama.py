"""A randomly initialised Llama of 8B shape in bfloat16, in bitsandbytes' NF4 and in fewbits' NF4.

    python benchmarks/llama.py
    python benchmarks/llama.py --tiny --device cpu

It needs transformers, peft, bitsandbytes and about 40 GB on the GPU. Each contender has a process
of its own; they set up together and are timed in turn. Both 4-bit contenders run the same code,
which imports bitsandbytes. The output head stays in bfloat16, as it does in transformers.

eager     transformers' forward with its growing cache, after a pass at the full length
compiled  the same modules over a static cache: one decoder layer is compiled, and the whole step
          is captured as a CUDA graph. Its logits are checked against transformers' first.
train     LoRA of rank 16 on every linear layer, with gradient checkpointing and autocast; paged
          8-bit AdamW for the 4-bit contenders, and PyTorch's fused AdamW for bfloat16

Memory is the peak of PyTorch's allocator while timing. It leaves out paged optimizer state, and the
temporary tensors inside a CUDA graph. COMPILE_BACKEND=aot_eager suits a machine without Triton.
"""

import argparse
import fcntl
import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback

CONTENDERS = ("bfloat16", "bitsandbytes", "fewbits")
FULL = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
TINY = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
PROMPT, TOKENS, CACHE_LENGTH = 128, 16, 256
TRAIN_SHAPE = (2, 512)
REPEATS = 3
LOGITS_TOLERANCE = 0.08  # times the root of the depth, as rounding grows; unrelated logits give 1.4
PATIENCE = 600  # seconds that a contender waits for the others


def build(contender, options):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(
        **(TINY if options.tiny else FULL), **heads, num_hidden_layers=options.layers
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(options.device)
    torch.manual_seed(0)
    for name, module in list(model.named_modules()):
        if not hasattr(module, "weight"):
            continue
        weight = module.to_empty(device=options.device).weight
        weight.normal_(0, config.initializer_range) if weight.ndim == 2 else weight.fill_(1)
        if contender != "bfloat16" and name.endswith("_proj"):
            model.set_submodule(name, quantized(weight.data))
            module.weight = None
    model.is_loaded_in_4bit = contender != "bfloat16"
    return model.eval()


def quantized(weight):
    import bitsandbytes as bnb

    rows, cols = weight.shape
    layer = bnb.nn.Linear4bit(cols, rows, False, weight.dtype, False, "nf4", device="meta")
    values = bnb.nn.Params4bit(weight, compress_statistics=False, quant_type="nf4", module=layer)
    layer.weight = values.to(weight.device)
    return layer


def prefill(model, batch):
    import torch

    prompt = torch.randint(model.config.vocab_size, (batch, PROMPT), device=model.device)
    output = model(prompt, use_cache=True, logits_to_keep=1)
    return output.logits.argmax(-1), output.past_key_values


def eager(model, batch):
    first, cache = prefill(model, batch)

    def run():
        token = first
        for _ in range(TOKENS):
            token = model(token, past_key_values=cache).logits.argmax(-1)
        cache.crop(-TOKENS)

    return run


def decoder_layer(layer, hidden, cos, sin, keys, values, position, mask):
    import torch
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    attention, (batch, groups, _, width) = layer.self_attn, keys.shape
    x = layer.input_layernorm(hidden)
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (project(x).view(batch, -1, 1, width) for project in projections)
    q, k = apply_rotary_pos_emb(q, k, cos, sin)
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position, v)
    # The heads that share keys go in as rows of one query, so that the cache is read once.
    q = q.view(batch, groups, -1, width)
    mixed = torch.nn.functional.scaled_dot_product_attention(q, keys, values, mask)
    hidden = hidden + attention.o_proj(mixed.reshape(batch, 1, -1))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def compiled(model, batch):
    import torch

    on_gpu, body = model.device.type == "cuda", model.model
    backend = os.getenv("COMPILE_BACKEND", "inductor" if on_gpu else "aot_eager")
    run_layer = torch.compile(decoder_layer, fullgraph=True, dynamic=False, backend=backend)
    token, grown = prefill(model, batch)
    padding = (0, 0, 0, CACHE_LENGTH - PROMPT)
    cache = [
        [torch.nn.functional.pad(part, padding).contiguous() for part in (one.keys, one.values)]
        for one in grown.layers
    ]
    expected = model(token, past_key_values=grown).logits.float()
    del grown
    position = torch.tensor([PROMPT], device=model.device)
    slots = torch.arange(CACHE_LENGTH, device=model.device).view(1, 1, 1, -1)

    def step():
        hidden = body.embed_tokens(token)
        cos, sin = body.rotary_emb(hidden, position[None])
        mask = torch.where(slots <= position, 0, -torch.inf).to(hidden.dtype)
        for layer, (keys, values) in zip(body.layers, cache, strict=True):
            hidden = run_layer(layer, hidden, cos, sin, keys, values, position, mask)
        logits = model.lm_head(body.norm(hidden))
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    error = float((step() - expected).norm() / expected.norm())
    if not error < LOGITS_TOLERANCE * len(body.layers) ** 0.5:
        raise RuntimeError(f"the compiled step's logits are off by {error:.3f}")
    replay = step
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay = graph.replay

    def run():
        position.fill_(PROMPT)
        for _ in range(TOKENS):
            replay()

    run.keeps_alive = step  # a graph holds only the addresses of its tensors
    return run


def train(model, _):
    import peft
    import torch

    model.gradient_checkpointing_enable({"use_reentrant": False})
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    trainable = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    if model.is_loaded_in_4bit:
        optimizer = importlib.import_module("bitsandbytes").optim.PagedAdamW8bit(trainable, 2e-4)
    else:
        optimizer = torch.optim.AdamW(trainable, 2e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, TRAIN_SHAPE, device=model.device)

    def run():
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = tuned(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


# Training comes last, since it adds adapters to the model.
TASKS = [(eager, 1), (eager, 16), (compiled, 1), (compiled, 16), (train, TRAIN_SHAPE[0])]


def measure(run, on_gpu):
    """The median seconds of a run, and the peak of PyTorch's allocator in GiB."""
    import torch

    wait = torch.cuda.synchronize if on_gpu else lambda: None
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(REPEATS):
        wait()
        start = time.perf_counter()
        run()
        wait()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0


def contend(contender, options, barrier):
    if contender == "fewbits":
        importlib.import_module("fewbits.compat").install()
    import torch

    on_gpu, failed = options.device != "cpu", False
    try:
        model = build(contender, options)
    except BaseException:
        barrier.abort()
        raise
    for task, batch in TASKS:
        if task.__name__ not in options.tasks:
            continue
        torch.set_grad_enabled(task is train)
        run = None
        gc.collect()
        try:
            run = task(model, batch)
            run()
            if on_gpu:
                torch.cuda.synchronize()
        except Exception:
            traceback.print_exc()
            run, failed = None, True
        barrier.wait()
        if run is not None:
            with open(options.lock, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                seconds, memory = measure(run, on_gpu)
            speed = f"{batch * TOKENS / seconds:8.1f} tokens/s"
            speed = f"{seconds * 1e3:8.1f} ms/step " if task is train else speed
            label = f"{task.__name__}, batch {batch}"
            print(f"{label:<20}{contender:<14}{speed}{memory:8.2f} GiB", flush=True)
        barrier.wait()
    sys.exit(failed)


def main():
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool is slower to start
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tasks = ("eager", "compiled", "train")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to try the script")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--lock", help="a file to lock while timing, on a GPU that others use")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(len(options.contenders), timeout=PATIENCE)
    with tempfile.TemporaryDirectory() as folder:
        options.lock = options.lock or os.path.join(folder, "lock")
        workers = [
            context.Process(target=contend, args=(contender, options, barrier))
            for contender in options.contenders
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    sys.exit(main())
