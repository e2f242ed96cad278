"""An ordinary transformers program that uses bitsandbytes. It does not mention fewbits:

    fewbits run examples/hugging_face.py
    fewbits run examples/hugging_face.py --small

In NF4, nested NF4 and int8 it loads a model and generates. It trains QLoRA with the Trainer,
resumes from a checkpoint, and saves the adapter and the quantized model. With `--evaluate`, it only
prints the perplexity of the models saved in `--output`: run that with plain `python` to see
the real bitsandbytes read them.
"""

import argparse
import contextlib
import io
import pathlib
import tempfile

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)

DTYPE = torch.float32
if torch.cuda.is_available():  # a T4's tensor cores take only float16
    DTYPE = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": DTYPE}
FORMATS = {
    "nf4": NF4,
    "nested-nf4": NF4 | {"bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def sample_text():
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return "".join(this.d.get(letter, letter) for letter in this.s)


def perplexity(model, tokens):
    rows = [row[None].to(model.device) for row in tokens.split(512) if len(row) > 1]
    with torch.no_grad():
        total = sum(model.eval()(row, labels=row).loss * (row.numel() - 1) for row in rows)
    return (total / sum(row.numel() - 1 for row in rows)).exp().item()


def generate(model, tokenizer, length):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).to(model.device)
    output = model.generate(**prompt, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def train(model, rows, folder, steps, resume=None):
    arguments = TrainingArguments(
        output_dir=folder,
        optim="paged_adamw_8bit",
        learning_rate=2e-4,
        max_steps=steps,
        save_steps=steps // 2,
        per_device_train_batch_size=1,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    torch.manual_seed(0)
    model = prepare_model_for_kbit_training(model)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    Trainer(model, arguments, train_dataset=dataset).train(resume_from_checkpoint=resume)
    return model


def demonstrate(name, options, tokenizer, tokens, folder):
    def load():
        config = BitsAndBytesConfig(**FORMATS[name])
        return AutoModelForCausalLM.from_pretrained(
            options.model, quantization_config=config, dtype=DTYPE
        )

    model = load()
    print(f"{name}: {model.get_memory_footprint() / 2**20:.0f} MiB")
    print(f"{name}: answer {generate(model, tokenizer, 8 if options.small else 32)!r}")
    print(f"{name}: perplexity {perplexity(model, tokens):.4f}")
    model.save_pretrained(folder / "model")
    if options.small and name != "nested-nf4":
        return

    steps, rows = (2, [tokens[:16]]) if options.small else (6, tokens.split(64))
    tuned = train(model, rows, folder / "run", steps)
    print(f"{name}: trained {perplexity(tuned, tokens):.4f}")
    halfway = str(folder / "run" / f"checkpoint-{steps // 2}")
    resumed = train(load(), rows, folder / "resumed", steps, halfway)
    print(f"{name}: resumed {perplexity(resumed, tokens):.4f}")
    resumed.save_pretrained(folder / "adapter")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--text", type=pathlib.Path, help="a file to train and evaluate on")
    parser.add_argument("--output", help="where to save; by default nothing is kept")
    parser.add_argument("--small", action="store_true", help="less text, and one short training")
    parser.add_argument("--evaluate", action="store_true")
    options = parser.parse_args()
    if options.evaluate and not options.output:
        parser.error("--evaluate needs --output")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else sample_text()
    tokens = tokenizer(text, return_tensors="pt").input_ids[0]
    tokens = tokens[:32] if options.small else tokens
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.formats:
            folder = pathlib.Path(options.output or scratch) / name
            if options.evaluate:
                model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=DTYPE)
                print(f"{name}: perplexity {perplexity(model, tokens):.4f}")
            else:
                demonstrate(name, options, tokenizer, tokens, folder)


if __name__ == "__main__":
    main()
