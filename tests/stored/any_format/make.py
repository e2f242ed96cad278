"""Wrote this folder, with fewbits at 23a180e, PyTorch 2.13, transformers 5.27 and PEFT 0.22.

It says what the files hold. Never write them again: add new ones beside them.
"""

import os
import pathlib
import tempfile

import fewbits as fb
import fewbits.hf
import fewbits.torch as ft
import peft
import torch
import transformers
from fewbits.torch._surgery import scale_inputs
from safetensors.torch import save_file
from torch import nn

os.chdir(pathlib.Path(__file__).parent)
torch.manual_seed(0)
torch.set_grad_enabled(False)
tokens, x = torch.randint(16, (1, 6)), torch.randn(3, 32)
expected = {"tokens": tokens, "x": x}


def weight(format, **options):
    return fb.quantize(torch.randn(16, 32), format, **options)


layers = {
    "int4": ft.QuantizedLinear(weight("int4", symmetric=False), torch.randn(16)),
    "nested": ft.QuantizedLinear(weight("nf4", nested=True)),
    "scaled": ft.QuantizedLinear(weight("fp8")),
    "embedding": ft.QuantizedEmbedding(weight("nvfp4")).half(),
    "head": ft.QuantizedLinear(weight("nvfp4")),
}
layers = nn.ModuleDict(layers)
layers.head.weight = layers.embedding.weight
scale_inputs(layers.scaled, torch.rand(32) + 0.5)
torch.save(layers, "layers.pt")
torch.save(layers.state_dict(), "layers_state.pt")
for name, layer in layers.items():
    expected[f"layers.{name}"] = layer(tokens if name == "embedding" else x)

decoding = nn.Linear(16, 16)
ft.quantize_parameter(decoding, "weight")
model = nn.Sequential(ft.QuantizedEmbedding(weight("mxfp4")), layers.int4, decoding)
program, expected["program"] = torch.export.export(model, (tokens,)), model(tokens)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
    node.meta.pop("from_node", None)
torch.export.save(program, "program.pt2")

sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
sizes |= {"initializer_range": 0.2}
gpt_oss = transformers.GptOssConfig(num_local_experts=2, num_experts_per_tok=2, **sizes)
for name, config, settings in (
    ("experts_as_in_memory", gpt_oss, {"format": "nf4"}),
    ("experts_outputs_first", gpt_oss, {"format": "mxfp4"}),
    ("gemma", transformers.Gemma3TextConfig(**sizes), {"format": "fp8", "embeddings": True}),
):
    with tempfile.TemporaryDirectory() as floats:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(floats)
        settings = fewbits.hf.FewbitsConfig(**settings)
        fewbits.hf.from_pretrained(floats, quantization_config=settings).save_pretrained(name)
    model = fewbits.hf.from_pretrained(name)
    expected[name] = model(tokens).logits
    if name == "experts_outputs_first":
        experts = model.model.layers[0].mlp.experts
        expected["down_proj"] = experts.down_proj
        torch.save(experts.parametrizations, "parametrizations.pt")
        torch.save(model.dequantize(), "decoded_experts.pt")
torch.save(model, "gemma.pt")

# This adapter holds the head's codes.
model = peft.get_peft_model(
    model, peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
)
model.save_pretrained("adapter")
os.remove("adapter/README.md")
expected["adapter"] = model(tokens).logits

save_file({name: value.clone() for name, value in expected.items()}, "expected.safetensors")
