"""Follows the loops and branches of a traced program, whose trips depend on its data.

They are numbered in order. In the card's program the number is part of an operation's name, and in
the program that runs here it goes with each count, so that the two can be joined.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

import jaxsmo

TAG = "site_"
_PACKAGE = Path(jaxsmo.__file__).parent


@dataclass
class Trips:
    """What one call of a program did."""

    entries: Counter[int] = field(default_factory=Counter)  # by site
    bodies: Counter[tuple[int, int]] = field(default_factory=Counter)  # by site and branch
    # For each launch of the kernel: the size of a working set, and each one's steps.
    kernels: list[tuple[int, list[int]]] = field(default_factory=list)

    def mean(self, site: int, branch: int = 0) -> float:
        """Return how often a body ran each time that its loop or branch was reached."""
        return self.bodies[site, branch] / max(self.entries[site], 1)


def _place(equation: Any) -> str:
    """Name the library's functions that made an equation, innermost first."""
    frames = getattr(equation.source_info.traceback, "frames", [])
    names = [f.function_name for f in frames if Path(f.file_name).is_relative_to(_PACKAGE)]
    return " < ".join(name.rpartition(".")[2] for name in names[:2])


class Sites:
    """Rewrites one `program`, to name its sites or, if it `counts`, to report to `trips`."""

    def __init__(self, program: Any, *, counts: bool) -> None:
        self.places: list[str] = []
        self.trips, self._counts = Trips(), counts
        self.program = self._rewritten(program)

    def _enter(self, site: int) -> None:
        self.trips.entries[site] += 1

    def _pass(self, site: int, branch: int) -> None:
        self.trips.bodies[site, branch] += 1

    def _launch(self, size: int, steps: Any) -> None:
        self.trips.kernels.append((size, np.ravel(steps).tolist()))

    def _report(self, listener: Callable[..., None], *variables: Any) -> list[Any]:
        """Return the equations that call a listener with the values of some variables."""
        if not self._counts:
            return []
        shapes = [np.zeros(own.aval.shape, own.aval.dtype) for own in variables]
        (call,) = jax.make_jaxpr(partial(jax.debug.callback, listener))(*shapes).eqns
        return [call.replace(invars=list(variables))]

    def _rewritten(self, program: Any, first: Any = ()) -> Any:
        equations = [*first, *(new for old in program.eqns for new in self._expanded(old))]
        return program.replace(eqns=equations, effects=program.effects | self._effects(equations))

    def _effects(self, parts: list[Any]) -> set[Any]:
        return {effect for part in parts for effect in part.effects} if self._counts else set()

    def _numbered(self, equation: Any) -> tuple[int, Any]:
        site, source = len(self.places), equation.source_info
        self.places.append(_place(equation))
        names = source.name_stack.extend(f"{TAG}{site}")
        return site, equation.replace(source_info=source.replace(name_stack=names))

    def _expanded(self, equation: Any) -> list[Any]:
        """Return the equations that take the place of one."""
        kind, params, before = equation.primitive.name, dict(equation.params), []
        if platforms := params.get("branches_platforms"):
            if ("cuda",) in platforms:
                # Only the inner loop has a branch for CUDA alone. Its other one runs here.
                beta, steps = equation.outvars[:2]
                listener = partial(self._launch, beta.aval.shape[-1])
                return [equation, *self._report(listener, steps)]
            bodies = [self._rewritten(params["branches"][platforms.index(None)])]
            params["branches"] = tuple(bodies * len(platforms))
        elif kind in ("while", "cond"):
            site, equation = self._numbered(equation)
            before = self._report(partial(self._enter, site))
            bodies = [
                self._rewritten(body, self._report(partial(self._pass, site, branch)))
                for branch, body in enumerate(params.get("branches") or [params["body_jaxpr"]])
            ]
            params |= {"branches": tuple(bodies)} if kind == "cond" else {"body_jaxpr": bodies[0]}
        else:
            nested = {
                key: self._rewritten(own) for key, own in params.items() if isinstance(own, Jaxpr)
            }
            bodies, params = list(nested.values()), params | nested
        effects = equation.effects | self._effects(bodies)
        return [*before, equation.replace(params=params, effects=effects)]
