"""What the commands report, as aligned lines or as JSON."""

import json
import math
import sys
from argparse import Namespace
from typing import Any, TextIO

import numpy as np

from jaxsmo._util.writing import descriptor
from jaxsmo.cli import class_tables
from jaxsmo.runtime.backend import Backend

# A longer list is cut short on the screen; JSON has all of it.
_LISTED = 12
_STANDARD_OUTPUT = 1
_TITLES = {
    "kkt_gap": "KKT gap",
    "seconds": "time",
    "first_fit_seconds": "first fit",
    "r2": "R2",
    "cv_r2": "cv R2",
}


def device_name(platform: str | None) -> str:
    """Name the device on which an estimator with this `device` parameter runs."""
    device = Backend.named(platform).device
    kind = device.device_kind
    return str(kind if kind == device.platform else f"{device.platform} ({kind})")


def shows_progress(options: Namespace) -> bool:
    return sys.stderr.isatty() and not options.quiet


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _for_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _for_screen(name: str, value: Any) -> str:
    if isinstance(value, list):
        items = [_for_screen("", item) for item in value[:_LISTED]]
        return ", ".join(items) + (f", ... ({len(value):,} in all)" if value[_LISTED:] else "")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("accuracy"):
        return f"{100 * value:.6g} %"
    if name.endswith("seconds"):
        return f"{value:.2f} s"
    if isinstance(value, float):
        return f"{value:.3g}" if name.endswith("_gap") else f"{value:.9g}"
    # A label or a column's name must not steer the terminal.
    return str(value) if str(value).isprintable() else repr(value)


def show(facts: dict[str, Any], options: Namespace, stream: TextIO | None = None) -> None:
    """Print the facts as `--json` and `--quiet` ask. Those that are `None` are left out.

    They go to standard error if the command writes a file to standard output.
    """
    facts = _for_json({name: value for name, value in facts.items() if value is not None})
    written = (getattr(options, name, None) for name in ("model", "output", "plot"))
    is_taken = _STANDARD_OUTPUT in map(descriptor, filter(None, written))
    if options.json:
        print(json.dumps(facts, default=str), file=sys.stderr if is_taken else sys.stdout)
    elif not getattr(options, "quiet", False):
        stream = sys.stderr if is_taken else stream or sys.stdout
        tabled = [name for name in facts if name.removeprefix("cv_") in class_tables.NAMES]
        tables = {name.removeprefix("cv_"): facts.pop(name) for name in tabled}
        titles = {name: _TITLES.get(name, name.replace("_", " ")) for name in facts}
        width = max(map(len, titles.values()))
        for name, title in titles.items():
            print(f"{title:<{width}}  {_for_screen(name, facts[name])}", file=stream)
        for line in class_tables.lines(tables):
            print(line, file=stream)
