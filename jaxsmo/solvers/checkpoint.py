"""Saves a long solve's progress, so that a killed one can go on.

A checkpoint is an .npz file: `format`, `version`, a `digest` of the problems, and the non-zero β
as `problem`, `variable` and `value`. Any feasible β leads to the same optimum, so that is enough.
"""

import hashlib
import os
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from jaxsmo._util import archive
from jaxsmo._util.arrays import Floats
from jaxsmo._util.writing import FilePath, atomic, check_writable
from jaxsmo.qp.problem import DualProblem, make_feasible
from jaxsmo.solvers.settings import ignore_progress

_FORMAT, _VERSION = "jaxsmo checkpoint", 1
_MEMBERS = ("format", "version", "digest", "problem", "variable", "value")


def _digest(problems: list[DualProblem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        for field in (problem.target, problem.lower, problem.upper, problem.sample):
            digest.update(field.astype("<f8").tobytes())
    return digest.hexdigest()


def _delete(path: FilePath) -> None:
    with suppress(FileNotFoundError):
        os.remove(os.path.realpath(path))


@dataclass
class _KeptPath:
    """A path whose file outlives the fit, which only notes here that it is done."""

    path: FilePath
    is_done: bool = False

    def __fspath__(self) -> str:
        return os.fspath(self.path)


@contextmanager
def kept(path: FilePath | None) -> Iterator[FilePath | None]:
    """Yield a `checkpoint` for a fit whose result is safe only at the end of the block.

    The file goes there, if the fit was done and nothing has failed since.
    """
    held = None if path is None else _KeptPath(path)
    yield held
    if held is not None and held.is_done:
        _delete(held)


class Checkpoint:
    """The file at `path`, rewritten atomically at most once in `interval` seconds."""

    def __init__(self, path: FilePath, interval: float, problems: list[DualProblem]) -> None:
        check_writable(path)
        self._path, self._interval, self._digest = path, interval, _digest(problems)
        self._due, self._lock = time.monotonic() + interval, threading.Lock()
        self._points: dict[int, Floats] = {}

    def resume(self, problems: list[DualProblem]) -> list[DualProblem]:
        """Start the problems where the file left them. Any other file is refused, and kept."""
        if not os.path.exists(self._path):
            return problems
        name = f"checkpoint {os.fspath(self._path)!r}"
        with open(self._path, "rb") as stream:
            try:
                with zipfile.ZipFile(stream) as bundle:
                    stored = [archive.read_array(bundle, f"{key}.npy") for key in _MEMBERS]
                kind, version, digest = (scalar.item() for scalar in stored[:3])
            except (*archive.DAMAGE, KeyError, ValueError) as error:
                raise ValueError(f"{name} exists, and is not a whole jaxsmo checkpoint.") from error
        owners, variables, values = stored[3:]
        if (kind, version) != (_FORMAT, _VERSION):
            raise ValueError(f"{name} is of another kind, or from a newer jaxsmo.")
        if digest != self._digest:
            raise ValueError(f"{name} belongs to another fit. Delete it, or choose another path.")
        resumed = list(problems)
        numbers, starts = np.unique(owners, return_index=True)
        for number, span in zip(
            numbers, np.split(np.arange(len(owners)), starts[1:]), strict=False
        ):
            beta = np.bincount(variables[span], values[span], len(problems[number].start))
            self._points[number] = make_feasible(problems[number], beta)
            resumed[number] = problems[number]._replace(start=self._points[number])
        return resumed

    def note(self, number: int, beta: Floats) -> None:
        """Remember a problem's latest β, and write the file if it is due."""
        with self._lock:
            if np.isfinite(beta).all():
                self._points[number] = beta.copy()
            if time.monotonic() >= self._due:
                self._write()

    def _write(self) -> None:
        used = {n: np.flatnonzero(beta) for n, beta in sorted(self._points.items())}
        if used:
            with atomic(self._path) as stream:
                np.savez(
                    stream,
                    format=_FORMAT,
                    version=_VERSION,
                    digest=self._digest,
                    problem=np.repeat(list(used), [len(places) for places in used.values()]),
                    variable=np.concatenate(list(used.values())),
                    value=np.concatenate([self._points[n][places] for n, places in used.items()]),
                )
        self._due = time.monotonic() + self._interval

    def close(self, *, is_done: bool) -> None:
        """Delete the file if the fit is done, and otherwise bring it up to date."""
        with self._lock:
            if not is_done:
                self._write()
            elif isinstance(self._path, _KeptPath):
                self._path.is_done = True
                with suppress(OSError):  # The model may still fit on its own disk.
                    self._write()
            else:
                _delete(self._path)
            self._due = np.inf


@dataclass
class Run:
    """The problems to solve, the `Settings.note` to solve them with, and whether that is done."""

    problems: Sequence[DualProblem]
    note: Callable[[int, Floats], None] = ignore_progress
    is_done: bool = False


@contextmanager
def kept_current(
    path: FilePath | None, interval: float, problems: Sequence[DualProblem]
) -> Iterator[Run]:
    """Resume the problems from the file at `path`, if there is one, and close it afterwards."""
    if path is None:
        yield Run(problems)
        return
    problems = list(problems)
    checkpoint = Checkpoint(path, interval, problems)
    run = Run(checkpoint.resume(problems), checkpoint.note)
    try:
        yield run
    finally:
        checkpoint.close(is_done=run.is_done)
