"""Host time of one call of a layer so small that the device is never the limit.

python benchmarks/layer_overhead.py [cuda|cpu]
"""

import statistics
import sys
import time

import bitsandbytes as bnb
import fewbits.torch as ft
import torch

WIDTH, CALLS, ROUNDS = 128, 200, 15


def main(device):
    layers = {"nn.Linear": torch.nn.Linear(WIDTH, WIDTH)}
    for name, library in (("bitsandbytes", bnb.nn), ("fewbits", ft)):
        for label, nested in (("nf4", False), ("nested nf4", True)):
            layer = library.LinearNF4(WIDTH, WIDTH, True, torch.bfloat16, nested)
            layers[f"{name} {label}"] = layer
    for layer in layers.values():
        layer.bfloat16().to(device)
    x = torch.randn(1, 1, WIDTH, dtype=torch.bfloat16, device=device)
    for training in (False, True):
        torch.set_grad_enabled(training)
        x.requires_grad_(training)
        seconds = {name: [] for name in layers}
        for _ in range(ROUNDS):
            for name, layer in layers.items():
                start = time.perf_counter()
                for _ in range(CALLS):
                    layer(x)
                seconds[name].append((time.perf_counter() - start) / CALLS)
                if x.is_cuda:
                    torch.cuda.synchronize()
        print("recording gradients" if training else "inference")
        for name, values in seconds.items():
            print(f"  {name:<26}{statistics.median(values) * 1e6:7.1f} us", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda")
