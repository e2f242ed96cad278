"""Wrote this folder, with fewbits 0.1.0 (e34b729), PyTorch 2.13 and transformers 5.27.

It says what the files hold. Never write them again: add new ones beside them.
"""

import os
import pathlib
import pickle
import shutil
import tempfile

import fewbits as fb
import fewbits.hf
import fewbits.torch as ft
import torch
import transformers
from fewbits._cli import main
from safetensors.torch import save_file
from torch import nn

os.chdir(pathlib.Path(__file__).parent)
HERE = pathlib.Path()
torch.manual_seed(0)
tokens, x = torch.randint(16, (1, 6)), torch.randn(3, 32)
expected = {"tokens": tokens, "x": x}

sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
with tempfile.TemporaryDirectory() as floats, torch.no_grad():
    config = transformers.MixtralConfig(num_local_experts=3, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(floats)
    settings = fewbits.hf.FewbitsConfig(blocksize=32, nested=True, skip="o_proj")
    model = transformers.MixtralForCausalLM.from_pretrained(floats, quantization_config=settings)
    model.save_pretrained(HERE / "experts")
    expected["experts"] = model(tokens).logits
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(floats)
    shutil.rmtree(HERE / "converted", ignore_errors=True)
    main(["quantize", floats, str(HERE / "converted")])
    model = fewbits.hf.from_pretrained(HERE / "converted")
    expected["converted"] = model(tokens).logits
    torch.save(model, HERE / "llama.pt")
    # PyTorch pickles no parametrized module, but it does pickle the parametrizations.
    moe = transformers.MixtralForCausalLM.from_pretrained(HERE / "experts")
    experts = moe.model.layers[0].mlp.experts
    expected["down_proj"] = experts.down_proj
    torch.save(experts.parametrizations, HERE / "parametrizations.pt")
    # Decoding leaves hooks behind, and so their names in a pickle.
    torch.save(moe.dequantize(), HERE / "decoded_experts.pt")

layers = {
    "nf4": ft.LinearNF4(32, 8, compress_statistics=False),
    "nested": ft.Linear4bit(32, 8, False, torch.bfloat16, quant_storage=torch.bfloat16),
    "fp4": ft.LinearFP4(32, 8),
    "int8": ft.Linear8bitLt(32, 8, has_fp16_weights=False, threshold=2.0),
    "trainable_int8": ft.Linear8bitLt(32, 8),
    "embedding_4bit": ft.Embedding4bit(16, 8),
    "embedding_nf4": ft.EmbeddingNF4(16, 8, torch.float16),
    "embedding_fp4": ft.EmbeddingFP4(16, 8),
    "embedding_8bit": ft.Embedding8bit(16, 8),
    "embedding_floats": ft.Embedding(16, 8),
    "embedding_stable": ft.StableEmbedding(16, 8),
}
layers = nn.ModuleDict(layers).to("cpu")
layers["pending"] = ft.LinearNF4(32, 8)
torch.save(layers, HERE / "layers.pt")
for name, layer in layers.items():
    expected[f"layers.{name}"] = layer(tokens if "embedding" in name else x).detach()
torch.save(layers.state_dict(), HERE / "layers_state.pt")

recipes = {"nf4": {"nested": True}, "fp4": {}, "dynamic8": {"blocksize": 20}, "int8": {}}
tensors = {name: fb.quantize(x.numpy(), name, **options) for name, options in recipes.items()}
(HERE / "tensors.pickle").write_bytes(pickle.dumps(tensors))
expected |= {f"tensors.{n}": torch.from_numpy(fb.dequantize(q)) for n, q in tensors.items()}
(HERE / "config.pickle").write_bytes(pickle.dumps(settings))

for name, optimizer in {"adamw": ft.optim.AdamW8bit, "lion": ft.optim.PagedLion32bit}.items():
    values = [nn.Parameter(torch.linspace(-1, 1, n)) for n in (4096 if name == "adamw" else 9, 5)]
    optimizer = optimizer(values, lr=0.1)
    for step in range(3):
        if step == 2:
            saved = {"values": [v.data for v in values], "state": optimizer.state_dict()}
            torch.save(saved, HERE / f"{name}.pt")
        for value in values:
            value.grad = torch.cos(torch.arange(len(value)) * (step + 1.0))
        optimizer.step()
    expected[name] = torch.cat(values).detach()

decoding = nn.Linear(32, 32)
ft.quantize_parameter(decoding, "weight", nested=True)
int8 = ft.Linear8bitLt(32, 32, has_fp16_weights=False, threshold=2.0)
chain = ft.EmbeddingNF4(16, 32), ft.LinearFP4(32, 32), int8, ft.Linear8bitLt(32, 32), decoding
model = nn.Sequential(*chain).to("cpu")
program = torch.export.export(model, (tokens,))
with torch.no_grad():  # decomposed, `multiply` becomes `product`
    decomposed = torch.export.export(model.requires_grad_(False), (tokens,)).run_decompositions()
    expected["program"] = model(tokens)
for name, each in {"program": program, "decomposed": decomposed}.items():
    for node in each.graph.nodes:
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(each, HERE / f"{name}.pt2")

save_file({name: value.clone() for name, value in expected.items()}, HERE / "expected.safetensors")
