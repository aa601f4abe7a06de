"""What `verbose=True` shows: the paths that a fit takes, and a progress bar."""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tqdm import tqdm

from jaxsmo.solvers.settings import Course, Settings

# The gap stays high until most support vectors are found, which takes up to this share of a fit.
_FINDING = 0.7
# Half of that is usually over after so many steps for each variable.
_HALFWAY_STEPS = 0.2
# The fall of the gap takes this share of what is left, and the last check takes the rest.
_FALLING = 0.9
# Shares are multiples of this power of two, so that their sums are exact.
_GRAIN = 2.0**-12
_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


def _share_done(course: Course, first_gap: float, tol: float) -> float:
    """Estimate how much of a problem's time has passed. It is less than 1."""
    # Each new row meets the support vectors of all the rows before it.
    found = course.admitted**2 * course.steps / (course.steps + _HALFWAY_STEPS * course.admitted)
    fallen = 0.0
    if course.admitted == 1 and 0 < tol < first_gap and course.gap < first_gap:
        fallen = math.log(first_gap / max(course.gap, tol)) / math.log(first_gap / tol)
    return (1 - (1 - _FINDING * found) * (1 - _FALLING * fallen)) // _GRAIN * _GRAIN


class _Meter:
    """Moves a bar by whole problems as they finish, and by shares of those that are open."""

    def __init__(self, bar: tqdm, tol: float) -> None:
        self._bar, self._tol, self._lock = bar, tol, threading.Lock()
        self._finished, self._open, self._shown = 0, 0.0, 0.0
        self._shares: dict[int, float] = {}
        self._first_gaps: dict[int, float] = {}

    def follow(self, number: int, course: Course | None) -> None:
        with self._lock:
            before = self._shares.pop(number, 0.0)
            if course is not None:
                if math.isfinite(course.gap):
                    self._first_gaps.setdefault(number, course.gap)
                first_gap = self._first_gaps.get(number, 0.0)
                # The gap rises again whenever shrunk variables return.
                self._shares[number] = max(before, _share_done(course, first_gap, self._tol))
            self._open += self._shares.get(number, 0.0) - before

    def report(self, finished: int, gap: float) -> None:
        with self._lock:
            self._finished += finished
            count = f"{self._finished}/{self._bar.total} problems"
            self._bar.set_postfix_str(f"{count}, gap={gap:.2e}", refresh=False)
            gain = max(self._finished + self._open - self._shown, 0)
            self._shown += gain
            self._bar.update(gain)


@contextmanager
def showing_progress(settings: Settings, total: int, verbose: bool) -> Iterator[Settings]:
    """Yield settings that show each path taken, the share done, the time left and the KKT gap."""
    if not verbose:
        yield settings
        return
    # The shares are rough from one moment to the next, so the time left goes by the mean pace.
    with tqdm(total=total, desc="SMO", miniters=0, smoothing=0, bar_format=_FORMAT) as bar:
        meter = _Meter(bar, settings.tol)
        yield replace(
            settings,
            report=meter.report,
            follow=meter.follow,
            explain=lambda text: bar.write(f"SMO: {text}", sys.stderr),
        )
