"""The kernels of a compiled HLO program, and their modelled time."""

import math
import re
from typing import NamedTuple

LAUNCH = 2e-6
BYTES_PER_SECOND = 3e12
# NVIDIA's peak rates for dense products on an H100 SXM, in operations a second.
RATES = {"bf16": 989e12, "f16": 989e12, "tf32": 494e12, "f32": 67e12, "f64": 67e12}

_VIEWS = {"bitcast", "get-tuple-element", "opt-barrier", "tuple"}
_SLICES = {"slice", "dynamic-slice"}
_LINE = re.compile(r" +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Buffer(NamedTuple):
    dtype: str
    shape: tuple

    @property
    def bytes(self):
        return math.prod(self.shape) * int(re.sub(r"\D", "", self.dtype) or 8) // 8


class Instruction(NamedTuple):
    opcode: str
    results: list
    operands: list
    arguments: str
    attributes: str

    def attribute(self, pattern):
        found = re.search(pattern, self.attributes)
        return found and found[1]


class Kernel(NamedTuple):
    name: str
    bytes: int
    arithmetic: float  # seconds at the peak rate
    loop: bool

    def seconds(self, *, arithmetic=False):
        return max(LAUNCH, self.bytes / BYTES_PER_SECOND, self.arithmetic if arithmetic else 0)


def read(text):
    """The kernels that the entry computation launches. A loop or a branch is marked, as one."""
    computations = _parse(text)
    entry = computations["ENTRY"]
    return [
        Kernel(
            name,
            _traffic(each, entry, computations),
            _arithmetic(each, entry, computations),
            each.opcode in ("while", "conditional"),
        )
        for name, each in entry.items()
        if each.opcode not in _VIEWS | {"parameter", "constant"}
    ]


def _parse(text):
    computations, body = {}, None
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            body = computations["ENTRY" if header[1] else header[2]] = {}
        elif body is not None and re.match(r" +(ROOT )?%", line):
            name, types, opcode, arguments, attributes = _LINE.match(line).groups("")
            results = [
                Buffer(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
                for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", types)
            ]
            if opcode == "custom-call" and len(results) > 1 and results[-1].dtype in ("s8", "u8"):
                results.pop()  # a library's scratch space
            operands = re.findall(r"%([^\s,]+)", arguments)
            for operand in operands:
                source, _, index = operand.rpartition("#")
                if source in body:  # TensorFlow writes an element of a tuple as `%tuple#1`.
                    element = [body[source].results[int(index)]]
                    body[operand] = Instruction("get-tuple-element", element, [source], "", "")
            body[name] = Instruction(opcode, results, operands, arguments, attributes)
    return computations


def _size(instruction):
    return sum(buffer.bytes for buffer in instruction.results)


def _traffic(kernel, entry, computations):
    """What it writes, and what it reads of each buffer, however many views of that it is given."""
    fused = computations[kernel.attribute(r"calls=%([^\s,]+)")] if kernel.opcode == "fusion" else {}
    inside = {int(i.arguments): name for name, i in fused.items() if i.opcode == "parameter"}
    reads = {}
    for index, name in enumerate(kernel.operands):
        whole = _size(entry[name])
        needed = _needed(inside[index], fused) if fused else whole
        needed = _size(kernel) if kernel.opcode in _SLICES else needed
        while entry[name].opcode == "bitcast":
            name = entry[name].operands[0]
        reads[name] = min(whole, reads.get(name, 0) + needed)
    return _size(kernel) + sum(reads.values())


def _needed(name, fused):
    """The bytes of a value that a fusion reads: all of them, unless it only takes slices."""
    whole = _size(fused[name])
    shares = []
    for user, each in fused.items():
        if name not in each.operands:
            continue
        if each.opcode in ("bitcast", "convert"):
            shares.append(whole * _needed(user, fused) // max(1, _size(each)))
        else:
            shares.append(_size(each) if each.opcode in _SLICES else whole)
    return min(whole, sum(shares)) if shares else whole


def _arithmetic(each, scope, computations):
    """The seconds that its products and convolutions take at the peak rate."""
    if each.opcode == "fusion":
        fused = computations[each.attribute(r"calls=%([^\s,]+)")]
        return sum(_arithmetic(inner, fused, computations) for inner in fused.values())
    summed = each.attribute(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]')
    labels = each.attribute(r"dim_labels=\w+_(\w+)->")
    if not (summed or labels):
        return 0
    first, second = (scope[name].results[0] for name in each.operands[:2])
    result = each.results[0]
    if summed:
        terms = math.prod(first.shape[int(axis)] for axis in re.findall(r"\d+", summed))
    else:
        roles = {"Input": (first, second), "Filter": (second, result)}
        result, weights = roles.get(each.attribute(r"convBackward(\w+)"), (result, second))
        terms = math.prod(weights.shape) // weights.shape[labels.index("o")]
    exact = first.dtype != "f32" or "highest" in each.attributes.lower()
    return 2 * math.prod(result.shape) * terms / RATES[first.dtype if exact else "tf32"]
