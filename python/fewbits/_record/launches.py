"""The kinds of launch. Each says what it reads and writes, and binds itself to memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fewbits._arrays.torch_adapter import CODES
from fewbits._calls import layers
from fewbits._calls.products import Plan, Request, Sibling, UnsupportedError
from fewbits._calls.weights import Weight, dequantize
from fewbits._dtypes import named as dtype_named
from fewbits._formats.layout import Layout
from fewbits._ops.forcing import Forcing
from fewbits._record.graph import Node, View, leaves, mapped
from fewbits._record.lengths import Affine
from fewbits.torch._fetching import stack_at

if TYPE_CHECKING:
    from fewbits._record.replay import Binding

Call = Callable[[int], int | None]  # takes a stream, and may return a status

_WITH_OUT = ("mm", "addmm", "bmm")
_MOST_DIRECT_ROWS = 64  # with more, decoding the weight for PyTorch's matmul may be faster


class Launch:
    name: str
    reads: list[View]
    writes: list[View]

    def absorb(self, other: Launch) -> bool:
        """Takes in a later launch that does not depend on this one, if one launch can do both."""
        return False

    def bind(self, binding: Binding) -> list[Call]:
        raise NotImplementedError


class Given(NamedTuple):
    """An argument that is not a tensor and differs from one replay to the next."""

    name: str


class Torch(Launch):
    """An operator of PyTorch, or a Python function."""

    def __init__(self, node: Node) -> None:
        self.node, self.name, self.reads, self.writes = node, node.name, node.reads, node.writes

    def bind(self, binding: Binding) -> list[Call]:
        node, objects = self.node, binding.objects

        def bound(leaf: View | Affine) -> Any:
            return binding.tensor(leaf) if isinstance(leaf, View) else leaf.at(binding.size)

        with torch.inference_mode(False):  # or a later run outside it could not write them
            arguments, named, results = mapped(
                bound, (View, Affine), (node.arguments, node.named, node.results)
            )
        function = node.function
        if self.name in _WITH_OUT and not node.named:
            function, named, results = getattr(torch, self.name), {"out": results[0]}, []
        late = [i for i, each in enumerate(arguments) if isinstance(each, (Given, weakref.ref))]

        def call(stream: int) -> None:
            given = list(arguments)
            for i in late:
                given[i] = objects[given[i].name] if type(given[i]) is Given else given[i]()
            found = function(*given, **named)
            for result, value in zip(results, leaves(Tensor, found), strict=False):
                result.copy_(value)

        return [call]


class Instruction(NamedTuple):
    operation: str
    place: str = "zero"
    view: View | None = None
    constant: float = 0.0
    function: str = "identity"
    rounding: torch.dtype = torch.float32
    slot: int = 0
    table_stride: int = 0


class Program(NamedTuple):
    shape: tuple[int, ...]
    code: list[Instruction]


class Programs(Launch):
    name = "interpret"

    def __init__(self, program: Program) -> None:
        self.programs = [program]
        arrays = [each for each in program.code if each.view]
        self.reads = [each.view for each in arrays if each.operation != "store"]  # type: ignore[misc]
        self.writes = [each.view for each in arrays if each.operation == "store"]  # type: ignore[misc]

    @staticmethod
    def packed(programs: Sequence[Program]) -> list[Launch]:
        """For programs that write different parts of one buffer."""
        launches: list[Launch] = []
        for launch in map(Programs, programs):
            if not (launches and launches[-1].absorb(launch)):
                launches.append(launch)
        return launches

    def absorb(self, other: Launch) -> bool:
        if type(other) is not Programs:
            return False
        programs = self.programs + other.programs
        length = sum(len(program.code) for program in programs)
        needs = {view.buffer for view in other.reads} & {view.buffer for view in self.writes}
        if len(programs) > layers.MOST_PROGRAMS or length > layers.MOST_INSTRUCTIONS or needs:
            return False
        self.programs, self.reads, self.writes = (
            programs,
            self.reads + other.reads,
            self.writes + other.writes,
        )
        return True

    def bind(self, binding: Binding) -> list[Call]:
        shapes = [
            ((1,) * (layers.AXES - len(p.shape)) + binding.scaled(p.shape), len(p.code))
            for p in self.programs
        ]
        code = [
            (
                layers.OPCODES.index(each.operation),
                layers.PLACES.index(each.place),
                layers.FUNCTIONS.index(each.function),
                CODES[each.rounding],
                each.constant,
                each.slot,
                each.table_stride,
                binding.strided(each.view),
            )
            for program in self.programs
            for each in program.code
        ]
        return [layers.bind(binding.backend, "interpret", (len(shapes), shapes, code))]


class Siblings(Launch):
    """Products that may share a launch, if their `key` is the same."""

    def __init__(self, node: Node, key: Any) -> None:
        self.nodes, self.key, self.name = [node], key, node.name
        self.reads, self.writes = node.reads, node.writes

    def absorb(self, other: Launch) -> bool:
        if not isinstance(other, type(self)) or self.key is None or other.key != self.key:
            return False
        if len(self.nodes) > layers.MOST_SIBLINGS:
            return False
        self.nodes += other.nodes
        self.reads, self.writes = self.reads + other.reads, self.writes + other.writes
        return True


class Dense(Siblings):
    """Small products with weights of floats."""

    def __init__(self, node: Node) -> None:
        views = node.named["x"], node.named["weight"], node.results[0]
        super().__init__(node, (*(CODES[view.dtype] for view in views), views[0].shape[0]))

    def bind(self, binding: Binding) -> list[Call]:
        products = []
        for node in self.nodes:
            x, weight, addend = (node.named[name] for name in ("x", "weight", "addend"))
            addresses = map(binding.address, (x, weight, node.results[0], addend))
            stride = addend.strides[0] if addend else 0
            products.append((*weight.shape, node.named["scale"], *addresses, stride))
        fields = *self.key[:-1], *binding.scaled(self.key[-1:]), len(products), products
        return [layers.bind(binding.backend, "multiply_dense", fields)]


class Products(Siblings):
    """Quantized products: nodes of fewbits::matmul_kernel."""

    def __init__(self, node: Node) -> None:
        x, _, layout, bias, offsets, *options = node.arguments
        # How x is rounded depends on the format.
        rounding = Layout.from_text(layout).spec if options[3:] else None
        key = x.buffer, x.offset, x.numel, bias and bias.dtype, options, rounding
        super().__init__(node, key if offsets is None and not options[1] else None)

    def plans(self, binding: Binding) -> list[Plan]:
        """Of products that round x: one for each node, or one for all."""
        return [plan for plan, _ in _cheapest(binding, self.nodes)]

    def bind(
        self, binding: Binding, source: Programs | None = None, keeps_x: bool = True
    ) -> list[Call]:
        """The `source` makes x, and the first product runs it."""
        planned = _cheapest(binding, self.nodes)
        by_torch = [
            plan.use_dense or stack_at((*plan.weight.addresses.values(),), node.arguments[2])
            for plan, node in planned
        ]
        calls: list[Any] = source.bind(binding) if source and by_torch[0] else []
        plans = [plan for plan, _ in planned]
        multiplies = multiplies_of(plans, binding, None if calls else source, keeps_x)
        for (plan, node), multiply, is_torch in zip(planned, multiplies, by_torch, strict=True):
            if is_torch:
                calls += Torch(node).bind(binding)
                continue
            addresses = map(binding.address, operands_of(node))
            workspace = binding.workspace(plan.workspace_bytes)
            calls.append(functools.partial(multiply, *addresses, workspace))
            binding.plans.append(plan)
        return calls


def operands_of(node: Node) -> tuple[View | None, ...]:
    """The arrays that follow the plan in fb_multiply, but for the workspace."""
    x, _, _, bias, offsets = node.arguments[:5]
    return x, bias, offsets, node.results[0]


def multiplies_of(
    plans: Sequence[Plan], binding: Binding, source: Programs | None, keeps_x: bool
) -> list[functools.partial[int]]:
    """Each takes the arguments of fb_multiply that follow the plan. The first runs the source."""
    if Forcing.current:
        Forcing.current.plans += plans
    calls = [functools.partial(plan.by_address(), plan.struct) for plan in plans]
    if source:
        interpret: Any = source.bind(binding)[0]
        multiply, keeps_x = binding.backend.lib.fb_multiply_result, keeps_x or len(plans) > 1
        calls[0] = functools.partial(multiply, plans[0].struct, interpret.args[0], keeps_x)
    return calls


def _cheapest(binding: Binding, nodes: Sequence[Node]) -> list[tuple[Plan, Node]]:
    """Plans, each with its first node: one for all, one for each format, or one for each."""
    formats: dict[object, list[Node]] = {}
    for node in nodes:
        formats.setdefault(Layout.from_text(node.arguments[2]).spec, []).append(node)
    if len(formats) > 1:
        apart = [each for alike in formats.values() for each in _cheapest(binding, alike)]
    else:
        apart = [(_plan(binding, node), node) for node in nodes]
    if len(nodes) == 1:
        return apart
    siblings = [
        Sibling(
            _weight(binding, *node.arguments[1:3]),
            binding.address(node.arguments[3]),
            binding.address(node.results[0]),
        )
        for node in nodes[1:]
    ]
    try:
        joint = _plan(binding, nodes[0], siblings)
    except UnsupportedError:
        return apart
    is_cheaper = joint.microseconds < sum(plan.microseconds for plan, _ in apart)
    return [(joint, nodes[0])] if is_cheaper else apart


def request_of(binding: Binding, node: Node, has_siblings: bool = False) -> Request:
    x, _, text, bias, offsets, threshold, backward, exact, *rounding = node.arguments
    layout, (rows,) = Layout.from_text(text), binding.scaled((x.numel // x.shape[-1],))
    return Request(
        backward=backward,
        m=rows,
        groups=layout.shape[0] if offsets else 0,
        dtype=_dtype_of(x.dtype),
        bias_dtype=_dtype_of((bias or x).dtype),
        exact=exact,
        threshold=threshold,
        has_dense=rows > _MOST_DIRECT_ROWS and not has_siblings and binding.device.type != "cpu",
        kernel=None,
        # The dispatcher drops those that are defaults.
        **dict(zip(("activations", "input_scale"), rounding, strict=False)),
    )


def _plan(binding: Binding, node: Node, siblings: Sequence[Sibling] = ()) -> Plan:
    weight = _weight(binding, *node.arguments[1:3])
    return Plan(weight, request_of(binding, node, bool(siblings)), siblings)


def _weight(binding: Binding, parts: Sequence[View], text: str) -> Weight:
    layout = Layout.from_text(text)
    addresses = dict(zip(layout.parts(), map(binding.address, parts), strict=True))
    return Weight(binding.backend, layout, addresses, None)


@functools.cache
def _dtype_of(dtype: torch.dtype) -> Any:
    return dtype_named(str(dtype).removeprefix("torch."))


class Decoding(Launch):
    """A node of fewbits::decode, which would otherwise be decoded and then copied."""

    def __init__(self, node: Node) -> None:
        self.node, self.name, self.reads, self.writes = node, node.name, node.reads, node.writes

    def bind(self, binding: Binding) -> list[Call]:
        weight, (out,) = _weight(binding, *self.node.arguments[:2]), self.writes
        return [functools.partial(dequantize, weight, binding.address(out), _dtype_of(out.dtype))]


class Native(Launch):
    """One of the other calls of `_calls.layers`. `fields(binding, node)` fills its struct."""

    def __init__(self, node: Node, fields: Callable[[Binding, Node], dict[str, Any]]) -> None:
        self.node, self.name, self.reads, self.writes = node, node.name, node.reads, node.writes
        self._fields = fields

    def bind(self, binding: Binding) -> list[Call]:
        return [layers.bind(binding.backend, self.name, self._fields(binding, self.node))]
