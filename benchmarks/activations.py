"""The loss after some steps of LoRA on a model in NF4, with each type of activations.

    python benchmarks/activations.py

Every run has the same adapters to start from and the same batches, of Python's own documentation.
The loss that is held out is on later text, and is computed with the run's own activations.
"""

import argparse
import time
from pydoc_data.topics import topics

import fewbits.hf
import peft
import torch
import transformers

HELD_OUT = 8  # batches


def train(name, activations, batches):
    config = fewbits.hf.FewbitsConfig(activations=activations)
    model = fewbits.hf.from_pretrained(name, quantization_config=config, dtype="float32")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
    losses, start = [], time.process_time()
    for ids in batches[:-HELD_OUT]:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    seconds = (time.process_time() - start) / len(losses)
    with torch.no_grad():
        held_out = sum(model(input_ids=ids, labels=ids).loss.item() for ids in batches[-HELD_OUT:])
    print(
        f"{activations or 'none':<6} first loss {losses[0]:.4f}  last {losses[-1]:.4f}  "
        f"held out {held_out / HELD_OUT:.4f}  {seconds:.2f} CPU seconds a step",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=128, help="in a batch")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer("\n".join(topics.values()), verbose=False, return_tensors="pt").input_ids
    batches = ids.split(options.tokens, dim=1)[: options.steps + HELD_OUT]
    for activations in (None, "int8", "fp8"):
        train(options.model, activations, batches)


if __name__ == "__main__":
    main()
