"""Reads the text of a compiled XLA program into its computations and their instructions."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_HEADING = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\](?:\{([\d,]*))?")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str
    lengths: tuple[int, ...]
    layout: tuple[int, ...]  # the axes, from the one whose elements are neighbours in memory

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype == "pred" else int(re.sub(r"\D", "", self.dtype)) // 8

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.lengths)}".replace(" ", "")


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    shapes: list[Shape]  # several for a tuple
    operands: list[Instruction]
    attributes: str
    is_root: bool
    last_user: str = ""

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def find(self, pattern: str) -> str:
        """Return the group of a pattern in the attributes, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, key: str) -> tuple[int, ...]:
        return _numbers(self.find(rf"\b{key}=\{{([\d,]*)"))

    def called(self, key: str) -> list[str]:
        """Return the names of the computations that an attribute lists."""
        return _NAME.findall(self.find(rf"\b{key}=(%[\w.-]+|\{{[^}}]*)"))

    @property
    def origin(self) -> str:
        """The nested names of the JAX operations that it was made from."""
        return self.find(r'op_name="([^"]*)')

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)')


class Module(NamedTuple):
    computations: dict[str, list[Instruction]]  # each in the order in which it runs
    entry: str


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def parse(text: str) -> Module:
    computations: dict[str, dict[str, Instruction]] = {}
    entry, own = "", {}
    for line in text.split("\n"):
        if heading := _HEADING.match(line):
            own = computations[heading[2]] = {}
            entry = heading[2] if heading[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, kind, opcode, operands, attributes = found.groups()
            shapes = [Shape(dtype, *map(_numbers, rest)) for dtype, *rest in _ARRAY.findall(kind)]
            inputs = [own[operand] for operand in _NAME.findall(operands)]
            is_root = line.lstrip().startswith("ROOT")
            own[name] = Instruction(name, opcode, shapes, inputs, attributes, is_root)
            for operand in inputs:
                operand.last_user = name
    return Module({name: list(own.values()) for name, own in computations.items()}, entry)
