"""What the experiments share: their command line, a stopwatch, and their table and figure."""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = Mapping[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with `--quick`, `--out` and `--seed`, to which more can be added."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("--quick", action="store_true", help="run at a tiny size, as a check")
    options.add_argument(
        "--out",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="the folder to write to (default: results)",
    )
    options.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    return options


def timed[T](call: Callable[[], T], warm_up: Callable[[], Any] | None = None) -> tuple[float, T]:
    """Return the seconds and the result of a call, after it or `warm_up` has run to compile."""
    (warm_up or call)()
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def cell(value: Any) -> str:
    """Format one value: floats to four significant digits, `None` as a dash."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value)


def markdown(rows: Sequence[Row]) -> str:
    """Lay out rows as an aligned Markdown table. Their keys are the headings."""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    lines = [headings, *([cell(row.get(key)) for key in headings] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=False))} |\n" for line in lines
    )


def write_table(rows: Sequence[Row], out: Path, name: str) -> Path:
    """Print the rows as a table and write it to `out/name.md`."""
    text, path = markdown(rows), out / f"{name}.md"
    out.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"{text}Wrote {path}")
    return path


def figure(columns: int = 1, size: tuple[float, float] = (5.0, 3.8)) -> tuple[Figure, Any]:
    """Return a figure that needs no display, and its (columns,) axes, each of `size` inches."""
    from matplotlib.figure import Figure

    picture = Figure((size[0] * columns, size[1]), layout="constrained")
    return picture, picture.subplots(1, columns, squeeze=False)[0]


def label_ticks(ax: Any, values: Sequence[float]) -> None:
    """Mark just these values on a logarithmic x axis, as plain numbers."""
    ax.set_xticks(values, [cell(value) for value in values])
    ax.set_xticks([], minor=True)


def write_figure(picture: Figure, out: Path, name: str) -> Path:
    """Write a figure to `out/name.png`."""
    path = out / f"{name}.png"
    out.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=110)
    print(f"Wrote {path}")
    return path
