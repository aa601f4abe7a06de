"""A program of the library, compiled for an H100 for its structure and run here for its trips."""

import heapq
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from experiments.gpu_model import cards, hlo
from experiments.gpu_model.costs import STANDARD_SIZE, Cost
from experiments.gpu_model.loops import TAG, Sites, Trips
from experiments.gpu_model.operations import cost_of
from experiments.gpu_model.storage import as_stored, stand_in
from jaxsmo.runtime.xla import cpu_options


class Place(NamedTuple):
    """Where a cost arises."""

    program: str
    loops: tuple[str, ...] = ()  # from the outermost
    operation: str = ""


def signature(function: Any, arguments: tuple[Any, ...], static: dict[str, Any]) -> Any:
    """Return a key that is the same for the calls that share a compiled program."""
    leaves, tree = jax.tree.flatten(arguments)
    shapes = [(np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves]
    return function, tree, tuple(shapes), tuple(static.items())


def longest_chain(steps: list[int]) -> int:
    """Return the steps until a launch ends, if each block goes to the first free multiprocessor."""
    ends = [0] * cards.MULTIPROCESSORS
    for count in steps:
        heapq.heapreplace(ends, ends[0] + count)
    return max(ends)


def _kernel_counts(thunks: str) -> Counter[str]:
    """Count the launches in XLA's list of them by name. The passes of a sort have a suffix."""
    return Counter(re.sub(r"__\d+$", "", name) for name in re.findall(r"\w+", thunks))


def _label(instruction: hlo.Instruction) -> str:
    largest = max(instruction.shapes, key=lambda shape: shape.nbytes, default="")
    return f"{instruction.name} {largest} {instruction.origin.rpartition('/')[2]}".strip()


class Structure:
    """The loops and operations of a compiled program, from its text and XLA's list of launches."""

    def __init__(self, name: str, text: str, thunks: str, places: list[str]) -> None:
        self._name, self._module, self._places = name, hlo.parse(text), places
        self._launches, self.thunks = _kernel_counts(thunks), thunks
        self._costs: dict[hlo.Instruction, Cost] = {}

    def _site(self, instruction: hlo.Instruction) -> int:
        found = re.search(rf"{TAG}(\d+)\)*/(while|cond)$", instruction.origin)
        if not found:
            raise NotImplementedError(f"The trips of {instruction.origin} are not known.")
        return int(found[1])

    def _walk(
        self, computation: str, times: float, loops: tuple[str, ...], trips: Trips
    ) -> Iterator[tuple[Place, Cost, float]]:
        """Yield the cost of each operation of a computation that runs so many `times`."""
        for own in self._module.computations[computation] if times else ():
            if own.opcode == "call":
                yield from self._walk(*own.called("to_apply"), times, loops, trips)  # type: ignore[call-arg, arg-type]
            elif known := own.find(r'"known_trip_count":\{"n":"(\d+)"'):
                # XLA then neither computes the test nor waits for it.
                inside = (*loops, f"{known} fixed trips")
                yield from self._walk(own.called("body")[0], times * int(known), inside, trips)
            elif own.opcode in ("while", "conditional"):
                site = self._site(own)
                inside = (*loops, f"{site}: {self._places[site]}")
                tests = times * (1 + trips.mean(site)) if own.opcode == "while" else times
                yield Place(self._name, inside, "test"), Cost(waits=1), tests
                for test in own.called("condition"):
                    yield from self._walk(test, tests, inside, trips)
                keys = "body", "branch_computations", "false_computation", "true_computation"
                for branch, body in enumerate(name for key in keys for name in own.called(key)):
                    yield from self._walk(body, times * trips.mean(site, branch), inside, trips)
            else:
                if own not in self._costs:
                    self._costs[own] = cost_of(own, self._module, self._launches)
                if self._costs[own]:
                    yield Place(self._name, loops, _label(own)), self._costs[own], times

    def costs(self, trips: Trips) -> dict[Place, Cost]:
        """Return the costs of a call that took these trips."""
        costs: defaultdict[Place, Cost] = defaultdict(Cost)
        for place, cost, times in self._walk(self._module.entry, 1, (), trips):
            costs[place].add(cost, times)
        for size, steps in trips.kernels:
            cost = Cost(steps=1, standard_steps=max(size / STANDARD_SIZE, 1))
            place = Place(self._name, ("the kernel",), f"steps of {size} variables")
            costs[place].add(cost, longest_chain(steps))
        return costs


def _compiled(name: str, traced: Any) -> tuple[Structure, list[str]]:
    sites, shapes = Sites(traced.jaxpr, counts=False), traced.jaxpr.in_avals
    donated = [k for k, own in enumerate(jax.tree.leaves(traced.args_info)) if own.donated]
    shapes = [
        jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type)  # type: ignore[no-untyped-call]
        for own in shapes
    ]
    program = jax.jit(jaxpr_as_fun(sites.program), donate_argnums=donated)
    lowered = program.lower(*cards.placed(shapes, cards.mesh_of(cards.H100)))
    with tempfile.TemporaryDirectory() as folder:
        text = lowered.compile(cards.OPTIONS | {"xla_dump_to": folder}).as_text() or ""
        thunks = "".join(path.read_text() for path in Path(folder).glob("*thunk_sequence.txt"))
    return Structure(name, text, thunks, sites.places), sites.places


class Program:
    """A `jitted` function for arguments of one shape."""

    def __init__(self, name: str, jitted: Any, arguments: tuple[Any, ...]) -> None:
        with jax.default_device(None):
            on_card = jitted.trace(*cards.placed(as_stored(arguments), cards.mesh_of(cards.H100)))
            self.structure, places = _compiled(name, on_card)
        self._result = on_card.out_info
        here = jitted.trace(*arguments)
        self._sites = Sites(here.jaxpr, counts=True)
        if self._sites.places != places:
            raise NotImplementedError(f"{name} has other loops here than on the card.")
        self._run: Callable[..., Any] = jax.jit(
            jaxpr_as_fun(self._sites.program), compiler_options=cpu_options()
        )

    def __call__(self, *arguments: Any) -> tuple[Any, dict[Place, Cost]]:
        """Return the result, and what it would have cost on the card."""
        self._sites.trips = Trips()
        if (result := stand_in(self._result, arguments)) is None:
            leaves = jax.block_until_ready(self._run(*jax.tree.leaves(arguments)))  # type: ignore[no-untyped-call]
            jax.effects_barrier()  # type: ignore[no-untyped-call]
            result = jax.tree.unflatten(jax.tree.structure(self._result), leaves)
        elif self._sites.places:
            raise NotImplementedError("A program that is not run must have fixed loops only.")
        return result, self.structure.costs(self._sites.trips)
