"""fewbits on the CPU beside ggml, format for format. Needs `pip install ggml-python`.

ggml rounds activations to 8 bits, and may repack a weight. Each layout that it offers is timed.
NF4 is timed too, as the measure of fewbits' other formats.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import fewbits as fb
import ggml
import numpy as np
from fewbits import _tensor
from fewbits._bench import arguments
from fewbits._bench.harness import LOOSE_TOLERANCE, TOLERANCES, Harness
from fewbits._containers.published.gguf import TYPES
from fewbits._dtypes import FLOAT32
from fewbits._formats import samples
from fewbits._formats.layout import Layout

FORMATS = (
    *(name.lower() for name, kind in TYPES.items() if kind.id < 42),
)  # which ggml-python knows
CONTEXT_BYTES = 16 << 20
GRAPH_NODES = 4
SAMPLE_ROWS = 13  # that ggml quantizes, slowly. They are repeated
ROUNDS = 3  # in turn, so that a busy neighbour slows every contender alike


def layouts(backend: Any) -> dict[str, int]:
    """ggml's buffer types by name. Writing to one of the extra ones repacks the weight."""
    found = [ggml.ggml_backend_get_default_buffer_type(backend)]
    lister = ggml.ggml_backend_reg_get_proc_address(
        ggml.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    signature = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
    extra = signature(lister)(ggml.ggml_backend_get_device(backend))
    while extra[len(found) - 1]:
        found.append(extra[len(found) - 1])
    return {ggml.ggml_backend_buft_name(kind).decode(): kind for kind in found}


def new_context() -> Any:
    return ggml.ggml_init(ggml.ggml_init_params(CONTEXT_BYTES, None, True))


def write(tensor: Any, array: np.ndarray) -> None:
    ggml.ggml_backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)


class Peer:
    """Copies of a random weight of one type, in one layout. Nothing is freed before exit."""

    def __init__(
        self, harness: Harness, backend: Any, kind: int, layout: int, n: int, k: int
    ) -> None:
        self.backend, self.n, self.k = backend, n, k
        values = harness.random((SAMPLE_ROWS, k), FLOAT32)
        sample = np.empty(SAMPLE_ROWS * ggml.ggml_row_size(kind, k), np.uint8)
        source, importance = (
            each.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            for each in (values, np.ones(k, np.float32))
        )
        ggml.ggml_quantize_chunk(kind, source, sample.ctypes.data, 0, SAMPLE_ROWS, k, importance)
        blocks = np.resize(sample, n * ggml.ggml_row_size(kind, k))
        self.decoded = np.empty((n, k), np.float32)
        floats = self.decoded.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        ggml.ggml_get_type_traits(kind).contents.to_float(blocks.ctypes.data, floats, n * k)
        context, count = new_context(), harness.copy_count(blocks.nbytes)
        self.weights = [ggml.ggml_new_tensor_2d(context, kind, k, n) for _ in range(count)]
        ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, layout)
        probe = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, k, 1)
        product = ggml.ggml_mul_mat(context, self.weights[0], probe)
        self.supported = ggml.ggml_backend_supports_op(backend, product)
        for weight in self.weights if self.supported else []:
            write(weight, blocks)

    def prepare(self, harness: Harness, x: np.ndarray) -> tuple[list[Any], float]:
        """A graph for each copy, and the relative error of the first one's result."""
        context = new_context()
        inputs = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, self.k, len(x))
        products = [ggml.ggml_mul_mat(context, weight, inputs) for weight in self.weights]
        ggml.ggml_backend_alloc_ctx_tensors(context, self.backend)
        write(inputs, x)
        graphs = [ggml.ggml_new_graph_custom(context, GRAPH_NODES, False) for _ in products]
        for graph, product in zip(graphs, products, strict=True):
            ggml.ggml_build_forward_expand(graph, product)
        ggml.ggml_backend_graph_compute(self.backend, graphs[0])
        y = np.empty((len(x), self.n), np.float32)
        ggml.ggml_backend_tensor_get(products[0], y.ctypes.data, 0, y.nbytes)
        return graphs, harness.check("ggml", y, x @ self.decoded.T, LOOSE_TOLERANCE)


def lines(
    harness: Harness, backend: Any, format: str, n: int, k: int, row_counts: list[int]
) -> Iterator[str]:
    ours = {}
    for name, spec in ("nf4", "nf4"), (format, TYPES[format.upper()].format):
        layout = Layout(spec, (n, k), FLOAT32)
        q = _tensor.from_parts(layout, samples.random_parts(layout))
        ours[f"fewbits {name}"] = harness.copies(q), fb.dequantize(q)
    kind = getattr(ggml, f"GGML_TYPE_{format.upper()}")
    peers = {
        f"ggml {format} {place}": Peer(harness, backend, kind, layout, n, k)
        for place, layout in layouts(backend).items()
    }
    compute = functools.partial(ggml.ggml_backend_graph_compute, backend)
    for rows in row_counts:
        x, contenders = harness.random((rows, k), FLOAT32), {}
        for name, (copies, w) in ours.items():
            error = harness.check(name, fb.linear(x, copies[0]), x @ w.T, TOLERANCES["float32"])
            contenders[name] = (functools.partial(fb.linear, x), copies, error)
        for name, peer in peers.items():
            if peer.supported:
                contenders[name] = (compute, *peer.prepare(harness, x))
        rounds = [[harness.time(*c[:2]) for c in contenders.values()] for _ in range(ROUNDS)]
        for (name, (_, _, error)), best in zip(contenders.items(), np.min(rounds, 0), strict=True):
            yield f"{n}x{k} {rows:4} rows  {name:24} {best / 1e3:8.3f} ms  error {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=arguments.shapes, default="4096x4096,14336x4096")
    parser.add_argument("--rows", type=arguments.counts, default="1,8,64,512")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["q4_0", "q4_k", "q8_0"])
    parser.add_argument("--threads", type=int, default=0)
    options = parser.parse_args()
    block = max(TYPES[format.upper()].weights for format in options.formats)
    if any(k % block for _, k in options.shapes):
        parser.error(f"these formats need K to be a multiple of {block}")
    harness = Harness("cpu", peers=False, threads=options.threads)
    backend, threads = ggml.ggml_backend_cpu_init(), harness.backend.lib.fb_get_num_threads()
    ggml.ggml_backend_cpu_set_n_threads(backend, threads)
    print(f"ggml {ggml.ggml_version().decode()}, {threads} threads")
    for (n, k), format in itertools.product(options.shapes, options.formats):
        for line in lines(harness, backend, format, n, k, options.rows):
            print(line, flush=True)


if __name__ == "__main__":
    main()
