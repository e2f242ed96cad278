"""`transformers serve` under `fewbits run`, on loopback."""

import concurrent.futures
import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request

import generation
import pytest

_PATIENCE = 240  # seconds


@pytest.fixture
def served(hf, need, transformers, tmp_path):
    """A model on the plain path, its tokenizer, and a function that posts to its server."""
    for name in ("fastapi", "openai", "uvicorn"):
        need(name)
    tokenizers, folder, log = need("tokenizers"), tmp_path / "model", tmp_path / "log"
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(256)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{{ messages[0].content }}"
    plain = generation.load("llama", optimized=False)
    for each in (plain, tokenizer):
        each.save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "fewbits", "run", "transformers", "serve", folder]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    command += ["--continuous-batching", "--cb-num-blocks", "8", "--cb-max-batch-tokens", "64"]
    settings = os.environ | {"TRANSFORMERS_VERBOSITY": "info", "HF_HUB_OFFLINE": "1"}
    settings["PATH"] = os.pathsep.join((sysconfig.get_path("scripts"), settings["PATH"]))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(**body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps({"model": str(folder), **body}).encode(),
            {"Content-Type": "application/json"},
        )
        with direct.open(request, timeout=_PATIENCE) as response:
            return json.load(response)

    with log.open("w") as output:
        server = subprocess.Popen(command, env=settings, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + _PATIENCE
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield plain, tokenizer, post, log
    finally:
        server.kill()  # its model's process ends with it
        server.wait()


def test_two_requests_at_once(served):
    plain, tokenizer, post, log = served
    prompts, tokens = ["w5 w9 w200 w31", "w77 w3 w18 w140 w66 w2 w99"], 40

    def answer(prompt):
        messages = [{"role": "user", "content": prompt}]
        return post(messages=messages, max_tokens=tokens, temperature=0)["choices"][0]["message"]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(answer, prompts))
    for prompt, found in zip(prompts, answers, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = plain.generate(ids, max_new_tokens=tokens)[0, ids.shape[1] :]
        assert found["content"].split() == tokenizer.decode(expected).split()
    (report,) = (line for line in log.read_text().splitlines() if "fewbits: " in line)
    assert f"continuous batching ran {generation.RECORD}" in report
