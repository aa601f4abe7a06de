"""What `verbose=True` shows: the paths that a fit takes, and a progress bar."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tqdm import tqdm

from jaxsmo.solvers.settings import Settings


@contextmanager
def showing_progress(settings: Settings, total: int, verbose: bool) -> Iterator[Settings]:
    """Yield settings that show each path taken, the finished problems and the latest KKT gap."""
    if not verbose:
        yield settings
        return
    lock = threading.Lock()
    with tqdm(total=total, desc="SMO", unit="problem", miniters=0) as bar:

        def report(finished: int, gap: float) -> None:
            with lock:
                bar.set_postfix_str(f"gap={gap:.2e}", refresh=False)
                bar.update(finished)

        yield replace(
            settings, report=report, explain=lambda text: bar.write(f"SMO: {text}", sys.stderr)
        )
