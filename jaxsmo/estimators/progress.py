"""The progress bar of `verbose=True`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from jaxsmo.solvers.settings import ignore_progress


@contextmanager
def progress_bar(total: int, verbose: bool) -> Iterator[Callable[[int, float], None]]:
    """Yield a `Settings.report` that shows the finished problems and the latest KKT gap."""
    if not verbose:
        yield ignore_progress
        return
    lock = threading.Lock()
    with tqdm(total=total, desc="SMO", unit="problem", miniters=0) as bar:

        def report(finished: int, gap: float) -> None:
            with lock:
                bar.set_postfix_str(f"gap={gap:.2e}", refresh=False)
                bar.update(finished)

        yield report
