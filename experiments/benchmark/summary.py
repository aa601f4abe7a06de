"""From the records of a run to its verdicts, its table and its chart."""

import math
import statistics
from typing import TYPE_CHECKING, Any

from experiments import report
from experiments.benchmark.cases import TOL
from experiments.benchmark.contestants import PEERS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, Any]

# How far a test score may be from the reference.
_SCORE_TOLERANCE = 0.002
# How many times the fastest peer's objective a linear model's may be.
_OBJECTIVE_TOLERANCE = 1.001
# The groups of single large fits, whose ratios are averaged.
_AVERAGED = {"binary", "one-vs-one", "regression", "one-class", "nu", "sparse"}


def fastest_peer(record: Record) -> tuple[str, float] | None:
    """Return the peer with the least warm time, and that time."""
    times = {name: peer["seconds"] for name, peer in record["peers"].items() if "seconds" in peer}
    return min(times.items(), key=lambda item: item[1], default=None)


def reference(record: Record) -> tuple[str, float] | None:
    """Return scikit-learn's test score or, if it has none, the most trusted peer's that has."""
    scores = ((name, record["peers"].get(name, {}).get("score")) for name in PEERS)
    return next(((name, score) for name, score in scores if score is not None), None)


def _relative_objective(record: Record) -> float | None:
    own, peer = record["jaxsmo"].get("objective"), fastest_peer(record)
    theirs = peer and record["peers"][peer[0]].get("objective")
    return own / theirs if own and theirs else None


def fault(record: Record) -> str | None:
    """Say why jaxsmo's time does not count, if that is so."""
    entry, expected = record["jaxsmo"], reference(record)
    if "stopped" in entry:
        return str(entry["stopped"])
    if not entry.get("gap", 0) <= TOL:
        return "gap above tol"
    if not (_relative_objective(record) or 1) <= _OBJECTIVE_TOLERANCE:
        return "objective too high"
    # The allowance is for rounding in the subtraction: 0.002 is a whole number of rows.
    if expected and not abs(entry["score"] - expected[1]) <= _SCORE_TOLERANCE + 1e-12:
        return "score differs"
    return None


def ratio(record: Record) -> float | None:
    """Return the fastest peer's time over jaxsmo's, if there is a peer and the answer is right."""
    peer = fastest_peer(record)
    return peer[1] / record["jaxsmo"]["seconds"] if peer and not fault(record) else None


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            break
    return f"{report.cell(float(f'{seconds / size:.3g}'))} {unit}"


def _notes(record: Record, times: dict[str, float]) -> list[str]:
    entry, fastest, notes = record["jaxsmo"], fastest_peer(record), []
    if reason := fault(record):
        notes.append(f"DOES NOT COUNT: {reason}")
    if entry.get("remark"):
        notes.append(entry["remark"])
    if relative := _relative_objective(record):
        notes.append(f"objective {relative:.5f} of the peer's")
    if record["baseline"] in times and "seconds" in entry:
        notes.append(f"{entry['seconds'] / times[record['baseline']]:.1f}x {record['baseline']}")
    if "compilation" in record["groups"] and "compilations" in entry:
        notes.append(f"{entry['compilations']} compilations, {entry['compile_seconds']:.2f} s")
    for name, peer in record["peers"].items():
        if "stopped" in peer:
            notes.append(f"{name} {peer['stopped']}")
        elif "seconds" not in peer:
            notes.append(f"{name} {_duration(peer['first'])}, once")
        elif fastest and name != fastest[0]:
            notes.append(f"{name} {_duration(peer['seconds'])}")
        if "gap" in peer:
            notes.append(f"{name} gap {peer['gap']:.2e}")
    return notes


def rows(records: list[Record]) -> list[dict[str, Any]]:
    """Return one row of the table for each record."""
    times = {r["name"]: r["jaxsmo"]["seconds"] for r in records if "seconds" in r["jaxsmo"]}
    table = []
    for record in records:
        entry, speed_up = record["jaxsmo"], ratio(record)
        peer, expected = fastest_peer(record), reference(record)
        bound = "" if entry.get("is_gap_exact") else "≥ "
        table.append(
            {
                "case": record["name"],
                "time": _duration(entry.get("seconds")),
                "fastest peer": peer and peer[0],
                "its time": peer and _duration(peer[1]),
                "ratio": speed_up and format(speed_up, ".2f" if speed_up > 0.1 else ".2g"),
                "time / floor": entry.get("floor") and f"{entry['seconds'] / entry['floor']:.1f}",
                "first call": _duration(entry.get("first")),
                "first, cached": _duration(entry.get("cached_first")),
                "peak MB": entry.get("peak_mb") and round(entry["peak_mb"]),
                "true gap": f"{bound}{entry['gap']:.2e}" if "gap" in entry else None,
                "score": f"{entry['score']:.4f}" if "score" in entry else None,
                "reference": expected and f"{expected[1]:.4f} ({expected[0]})",
                "notes": "; ".join(_notes(record, times)),
            }
        )
    return table


def footer(results: dict[str, Any]) -> str:
    """Give the mean ratio of the large fits, the hardware and the versions."""
    machine, lines = results["machine"], []
    large = [record for record in results["cases"] if _AVERAGED & set(record["groups"])]
    if ratios := [found for record in large if (found := ratio(record))]:
        mean = statistics.geometric_mean(ratios)
        lines.append(
            f"Geometric mean ratio of {len(ratios)} of {len(large)} large fits: {mean:.2f}."
        )
    lines.append(
        f"{machine['processor']}, {machine['cores']} cores, {machine['memory_gib']:.0f} GiB. "
        f"Device: {machine['device']}, {machine['float32_gflops']:,.0f} float32 GFLOP/s, "
        f"reading {machine['read_gb_per_second']:,.0f} GB/s."
    )
    lines.append(
        ", ".join(f"{name} {number}" for name, number in machine["versions"].items()) + "."
    )
    return "\n".join(lines)


def chart(records: list[Record]) -> Figure:
    """Draw each case's ratio as a bar from 1, on a logarithmic axis, so that losses show."""
    raced = [record for record in records if fastest_peer(record)]
    picture, (ax,) = report.figure(size=(7.0, 1.0 + 0.24 * len(raced)))
    ratios = [ratio(record) or 1.0 for record in raced]
    colours = ["tab:blue" if found >= 1 else "tab:red" for found in ratios]
    ax.barh(range(len(raced)), [found - 1 for found in ratios], left=1, color=colours)
    for place, (record, found) in enumerate(zip(raced, ratios, strict=True)):
        peer, _ = fastest_peer(record) or ("", 0)
        text = (
            "does not count" if fault(record) else f"{report.cell(float(f'{found:.2g}'))}x {peer}"
        )
        ax.text(max(found, 1) * 1.04, place, text, va="center", size=8)
    ax.axvline(1, color="0.15", linewidth=1)
    low, high = min([1, *ratios]) / 1.2, max([1, *ratios])
    high *= max(high / low, 4) ** 0.35  # room for the longest bar's label
    ticks = [2.0**power for power in range(math.ceil(math.log2(low)), int(math.log2(high)) + 1)]
    ax.set(xscale="log", xlim=(low, high), ylim=(max(len(raced), 1) - 0.4, -0.6))
    report.label_ticks(ax, ticks)
    ax.set_yticks(range(len(raced)), [record["name"] for record in raced], size=9)
    ax.set_xlabel("the fastest peer's time over jaxsmo's")
    return picture
