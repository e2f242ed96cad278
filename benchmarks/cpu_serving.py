"""Continuous batching, T5 and Whisper on the CPU, in NF4, with and without `optimize`.

    python benchmarks/cpu_serving.py batching
    python benchmarks/cpu_serving.py t5
    python benchmarks/cpu_serving.py whisper --audio speech.wav

The two models take turns in one process, and a rate is the best of a few calls. For batching it is
from the 8th token to the 72nd; for the others, of the whole call, with the encoder. The audio is
16-bit mono at 16 kHz, of any length.
"""

import argparse
import copy
import functools
import os
import time
import wave

import fewbits.hf
import torch
import transformers
from generation import LONG, SHORT, generate_batch

PROMPT = 128
TEXT = (
    "translate English to German: The train left the station early in the morning, and the "
    "passengers watched the fields and the villages go by until they reached the sea at noon."
)


def generate(model, **inputs):
    start = time.perf_counter()
    ids = model.generate(**inputs)
    return ids.tolist(), ids.shape[1] / (time.perf_counter() - start)


def decode(model, prompt):
    seconds = []
    for tokens in (SHORT, LONG):
        start = time.perf_counter()
        ids = model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens)
        seconds.append(time.perf_counter() - start)
    return ids.tolist(), (LONG - SHORT) / (seconds[1] - seconds[0])


def batching(options):
    prompts = torch.arange(100, 100 + 16 * PROMPT).view(16, PROMPT)
    calls = {"generate": functools.partial(decode, prompt=prompts[:1])}
    for count in (1, 4, 16):
        calls[f"{count} at once"] = functools.partial(
            generate_batch, prompts=prompts[:count].tolist()
        )
    return transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", calls


def with_beams(inputs):
    return {f"{n} beams": functools.partial(generate, num_beams=n, **inputs) for n in (1, 4)}


def t5(options):
    name = "google-t5/t5-small"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return transformers.AutoModelForSeq2SeqLM, name, with_beams({**inputs, "max_new_tokens": 96})


def whisper(options):
    name = "openai/whisper-tiny"
    with wave.open(options.audio) as audio:
        samples = torch.frombuffer(
            bytearray(audio.readframes(audio.getnframes())), dtype=torch.int16
        )
    inputs = transformers.AutoProcessor.from_pretrained(name)(
        samples.numpy() / 32768,
        sampling_rate=16000,
        truncation=False,
        return_attention_mask=True,
        return_tensors="pt",
    )
    inputs = {**inputs, "return_timestamps": True, "language": "en"}
    return transformers.AutoModelForSpeechSeq2Seq, name, with_beams(inputs)


def main():
    suites = {each.__name__: each for each in (batching, t5, whisper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--audio")
    parser.add_argument("--only", nargs="+", default=[""], help="the starts of the rows' names")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    os.environ["FEWBITS_OPTIMIZE"] = "0"
    auto, name, calls = suites[options.suite](options)
    config = fewbits.hf.FewbitsConfig("nf4")
    plain = auto.from_pretrained(
        name, dtype="float32", device_map="cpu", quantization_config=config
    )
    models = {"optimized": fewbits.hf.optimize(copy.deepcopy(plain)), "plain": plain}
    print(f"{name}, {torch.get_num_threads()} threads")
    for row, call in calls.items():
        if not row.startswith(tuple(options.only)):
            continue
        rates, seconds, tokens = ({kind: [] for kind in models} for _ in range(3))
        for _ in range(options.rounds):
            for kind, model in models.items():
                start = time.perf_counter()
                tokens[kind], rate = call(model)
                seconds[kind].append(time.perf_counter() - start)
                rates[kind].append(rate)
        cells = (f"{k} {max(rates[k]):6.1f} tokens/s, {min(seconds[k]):5.2f} s" for k in models)
        verdict = "the same" if tokens["optimized"] == tokens["plain"] else "OTHER"
        print(f"{row:<12}{'; '.join(cells)}; {verdict} tokens", flush=True)
    print(fewbits.hf.explain(models["optimized"]).splitlines()[-1])


if __name__ == "__main__":
    main()
