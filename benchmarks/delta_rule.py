"""One recurrent layer of Qwen3.5's default shape, forward and backward, beside transformers' own.

python benchmarks/delta_rule.py [tokens] [dtype] [device]

Both have frozen NF4 weights. "Core" leaves out the time of the layer's linear modules.
"""

import copy
import sys
import time

import fewbits.hf
import fewbits.torch
import torch
import transformers


def main(tokens="1024", dtype="bfloat16", device="cpu"):
    sizes = {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes)
    plain = transformers.AutoModel.from_config(config, dtype=getattr(torch, dtype)).to(device)
    plain = fewbits.torch.quantize_model(plain).requires_grad_(False).train()
    x = torch.randn(1, int(tokens), config.hidden_size).to(device, plain.dtype).requires_grad_()

    def milliseconds(module, x):
        best = [float("inf")] * 2
        for _ in range(3):
            start = time.perf_counter()
            (y := module(x)).flatten()[0].item()
            middle = time.perf_counter()
            torch.autograd.grad(y, x, y.detach())[0].flatten()[0].item()
            best = [*map(min, best, (middle - start, time.perf_counter() - middle))]
        return torch.tensor(best) * 1000

    own = plain.layers[0].linear_attn
    linears = [each for each in own.children() if isinstance(each, torch.nn.Linear)]
    products = sum(
        milliseconds(each, x.new_ones(x.shape[1], each.in_features, requires_grad=True))
        for each in linears
    )
    fast = fewbits.hf.optimize(copy.deepcopy(plain)).layers[0].linear_attn
    for name, layer in {"transformers": own, "fewbits": fast}.items():
        whole = milliseconds(layer, x)
        for way, total, core in zip(("forward", "backward"), whole, whole - products, strict=True):
            print(f"{name}, {way}: {total:.0f} ms, core {core:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
