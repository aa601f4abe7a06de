"""Estimate the time of benchmark cases on an H100, from programs that are compiled for one.

The counts come from a real run on the CPU. The times are estimates: nothing runs on a card.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from experiments import report
from experiments.benchmark import cases
from experiments.gpu_model.estimate import MODELLED, estimate

_CAPTION = "Estimated for an H100, not measured. The estimate and its parts are in milliseconds."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m experiments.gpu_model", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a case, a group or a pattern (default: main)")
    add("--data", type=Path, default=Path(), metavar="DIR", help="the folder of the data sets")
    add("--json", action="store_true", help="print one JSON object, by case name")
    add("-v", "--verbose", action="store_true", help="add the costs by program, loop and operation")
    return parser


def _choose(options: argparse.Namespace) -> list[cases.Case]:
    chosen = cases.select(options.cases or ["main"])
    for case in chosen:
        if case.task not in MODELLED:
            raise ValueError(f"{case.name} is not an estimator's fit, prediction or search.")
        if not all(path.exists() for path in case.data.files(options.data)):
            raise ValueError(f"--data must name the folder with the data for {case.name}.")
    if not importlib.util.find_spec("jax_plugins"):
        raise ValueError('This needs JAX\'s CUDA compiler: pip install ".[gpu-compiler]"')
    return chosen


def _row(heading: str, name: str, found: dict[str, Any]) -> dict[str, Any]:
    times = {"estimate": found["estimate_s"], **found["parts_s"]}
    return {
        heading: name,
        **{count: found[count] for count in ("waits", "launches", "steps")},
        **{f"{part} ms": round(1e3 * seconds, 1) for part, seconds in times.items()},
    }


def _summary(name: str, found: dict[str, Any]) -> dict[str, Any]:
    sent = {f"MB {way}": round(found[f"bytes_{way}"] / 1e6, 1) for way in ("up", "down")}
    answer = {key: found[key] for key in ("converged", "objective", "true_gap")}
    return _row("case", name, found) | sent | answer


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    try:
        chosen = _choose(options)
    except ValueError as error:
        parser.error(str(error))
    results = {}
    for case in chosen:
        found = results[case.name] = estimate(case, options.data, has_details=options.verbose)
        print(f"{case.name}: an estimated {found['estimate_s']:.3f} s", file=sys.stderr)
    if options.json:
        print(json.dumps(results, indent=1))
        return
    print(_CAPTION, end="\n\n")
    for name, found in results.items():
        for level in ("programs", "loops", "operations") if options.verbose else ():
            print(report.markdown([_row(f"{name}: {level}", *own) for own in found[level].items()]))
    print(report.markdown([_summary(*own) for own in results.items()]), end="")


if __name__ == "__main__":
    # The CUDA plugin is wanted for its compiler alone, even where there is a card.
    jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]
    main()
