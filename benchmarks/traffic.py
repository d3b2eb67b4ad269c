"""Estimate the memory traffic of a compiled GPU program from its HLO text.

The estimate assumes that each kernel reads its operands once and writes its results once.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE)


class Instruction(NamedTuple):
    shape: str
    operation: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.attributes)) else ""


class Kernel(NamedTuple):
    bytes: int
    name: str
    shape: str
    source: str


Computation = dict[str, Instruction]


def bytes_of(shape: str) -> int:
    arrays = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for _, bits, sizes in arrays)


def _read_of(name: str, fusion: Computation) -> Iterator[int]:
    """Yield the number of bytes that each consumer of the value `name` reads.

    A slice reads only the part that it selects. An in-place update reads none of the array that it updates.
    """
    for user, (shape, operation, operands, _) in fusion.items():
        if name in operands and operation == "bitcast":
            yield from _read_of(user, fusion)
        elif operands[:1] == [name] and operation in ("slice", "dynamic-slice", "gather"):
            yield bytes_of(shape)
        elif name in operands and not (operands[0] == name and operation in ("dynamic-update-slice", "scatter")):
            yield bytes_of(fusion[name].shape)


def _moved_by(fusion: Computation, result: str) -> int:
    total = bytes_of(result)
    for name, (shape, operation, operands, _) in fusion.items():
        if operation == "parameter":
            total += min(bytes_of(shape), sum(_read_of(name, fusion)))
        elif operation == "dynamic-update-slice":  # writes only the update, not the whole array
            total += bytes_of(fusion[operands[1]].shape) - bytes_of(shape)
        elif operation == "scatter":  # reads and writes only the updated elements
            total += 2 * bytes_of(fusion[operands[2]].shape) - bytes_of(shape)
    return total


def kernels(program: str) -> list[Kernel]:
    """Return the program's kernels, sorted by memory traffic with the largest first.

    A kernel in a loop is counted once per iteration, or only once if the trip count is unknown.
    """
    computations: dict[str, Computation] = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%?([\w.-]+) \([^\n]*\n(.*?)^\}", program, re.MULTILINE | re.DOTALL):
        computations[entry.strip() or name] = {
            name: Instruction(shape, operation, re.findall(r"%([\w.-]+)", operands), attributes)
            for name, shape, operation, operands, attributes in INSTRUCTION.findall(body)
        }

    def walk(computation: Computation, turns: int) -> Iterator[Kernel]:
        for name, row in computation.items():
            inner = row.attribute(r"(?:body=|calls=|to_apply=|true_computation=|computations=\{[^}]*)%([\w.-]+)")
            if row.operation in ("while", "call", "conditional"):
                yield from walk(computations[inner], turns * int(row.attribute(r'trip_count":\{"n":"(\d+)') or 1))
            elif row.operation in ("fusion", "custom-call", "copy"):
                shapes = [re.sub(r"[us]8\[\d+\]", "", row.shape), *(computation[x].shape for x in row.operands)]
                whole = sum(map(bytes_of, shapes))  # excludes a library call's workspace buffer
                moved = _moved_by(computations[inner], row.shape) if row.operation == "fusion" else whole
                yield Kernel(turns * moved, name, row.shape, row.attribute(r'op_name="([^"]*)"'))

    return sorted(walk(computations["ENTRY"], 1), reverse=True)
