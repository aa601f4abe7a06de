"""Time jaxsmo beside its peers, and write benchmark.json, .md and .png, and a narrow brief.md.

With no CASE it runs the group `main`, or `accelerator` if --device names one.
"""

import argparse
import importlib.util
import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments import report
from experiments.benchmark import cases, summary
from experiments.benchmark.contestants import PEERS
from experiments.benchmark.race import Race
from experiments.benchmark.remote import CutOff, Failed

# Time on an accelerator is scarce: seconds for one call, and minutes for the whole run.
_ACCELERATOR_LIMIT, _ACCELERATOR_MINUTES = 40.0, 9.5
# The columns of the table that fits a page.
_BRIEF = ("case", "time", "fastest peer", "its time", "ratio", "first call", "first, cached")


def _parser() -> argparse.ArgumentParser:
    parser = report.parser(__doc__)
    parser.prog, add = "python -m experiments.benchmark", parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a case, a group, or a pattern such as 'a9a*'")
    add("--data", type=Path, metavar="DIR", help="the folder of the data sets")
    add("--list", action="store_true", help="list the groups and their cases")
    add("--device", choices=("cpu", "gpu", "tpu"), default="cpu", help="where jaxsmo runs")
    add("--peer", action="append", choices=[*PEERS, "none"], help="run only this peer; repeatable")
    add("--repeats", type=int, default=Race.repeats, help="warm calls (default: %(default)s)")
    add("--limit", type=float, help="seconds for one call (default: 600; 40 on an accelerator)")
    add(
        "--patience",
        type=float,
        default=Race.patience,
        help="seconds before a peer that is far behind another is cut off (default: %(default)s)",
    )
    add("--minutes", type=float, help="for the whole run (default: no end; 9.5 on an accelerator)")
    add("--update", action="store_true", help="keep the other cases of an earlier benchmark.json")
    add("--show", type=Path, metavar="JSON", help="run nothing: make the table and chart of a file")
    return parser


def _list() -> None:
    for group in dict.fromkeys(group for case in cases.CASES for group in case.groups):
        print(f"{group}: {' '.join(case.name for case in cases.select([group]))}")


def _choose(options: argparse.Namespace) -> list[cases.Case]:
    default = "quick" if options.quick else "main" if options.device == "cpu" else "accelerator"
    chosen = cases.select(options.cases or [default])
    needs = {case.name: case.data.files(options.data or Path()) for case in chosen}
    stored = [name for name, files in needs.items() if files]
    if stored and options.data is None:
        if options.cases or len(stored) == len(chosen):
            raise ValueError(f"--data must name the folder with the data for {stored[0]}.")
        print(f"Without --data these are left out: {', '.join(stored)}")
        return [case for case in chosen if case.name not in stored]
    if missing := [path for files in needs.values() for path in files if not path.is_file()]:
        raise ValueError(f"--data lacks {missing[0]}.")
    return chosen


def _run(options: argparse.Namespace) -> dict[str, Any]:
    chosen, is_cpu = _choose(options), options.device == "cpu"
    if options.repeats < 1:
        raise ValueError("--repeats must be at least 1.")
    minutes = options.minutes or (math.inf if is_cpu else _ACCELERATOR_MINUTES)
    race = Race(
        options.data or Path(),
        options.device,
        options.seed,
        options.repeats,
        limit=options.limit or (Race.limit if is_cpu else _ACCELERATOR_LIMIT),
        patience=options.patience,
        deadline=time.monotonic() + 60 * minutes,
        peers=options.peer or PEERS,
    )
    path, machine = options.out / "benchmark.json", race.describe()
    earlier = _read(path)["cases"] if options.update and path.exists() else []
    records = {record["name"]: record for record in earlier}
    options.out.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(chosen, 1):
        records[case.name] = race.run(case) | {"seed": options.seed}
        results = {"machine": machine, "cases": list(records.values())}
        # A run that is killed while it writes must leave the earlier cases readable.
        path.with_suffix(".part").write_text(json.dumps(results, indent=1), encoding="utf-8")
        path.with_suffix(".part").replace(path)
        (row,) = summary.rows([records[case.name]])
        cells = (f"{name}: {value}" for name, value in row.items() if value)
        print(f"[{number}/{len(chosen)}] {' | '.join(cells)}", flush=True)
    print(f"Wrote {path}")
    return results


def _read(path: Path) -> dict[str, Any]:
    results = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(results, dict) or not {"machine", "cases"} <= set(results):
        raise ValueError(f"{path} was not written by this benchmark.")
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0, or 1 if one of jaxsmo's times does not count."""
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if options.list:
        _list()
        return 0
    try:
        results = _read(options.show) if options.show else _run(options)
        records = results["cases"]
        if options.show and options.cases:
            by_name = {record["name"]: record for record in records}
            records = [by_name[c.name] for c in cases.select(options.cases) if c.name in by_name]
    except (ValueError, OSError, CutOff, Failed) as error:
        parser.exit(2, f"error: {error}\n")
    rows = summary.rows(records)
    report.write_table(rows, options.out, "benchmark")
    brief = report.markdown([{name: row[name] for name in _BRIEF} for row in rows])
    (options.out / "brief.md").write_text(brief, encoding="utf-8")
    print(summary.footer(results | {"cases": records}))
    if importlib.util.find_spec("matplotlib"):
        report.write_figure(summary.chart(records), options.out, "benchmark")
    return int(any(map(summary.fault, records)))


if __name__ == "__main__":
    sys.exit(main())
