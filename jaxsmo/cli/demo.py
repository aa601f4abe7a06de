"""`jaxsmo demo`: a real fit and a picture, with nothing to download."""

import itertools
import os
import sys
import time
import warnings
from argparse import Namespace

from sklearn.datasets import load_digits, make_blobs
from sklearn.model_selection import train_test_split

import jaxsmo
from jaxsmo.cli import pictures, report
from jaxsmo.estimators.svm import SVC

# Written into the picture, so that a later demo replaces its own and no other file.
_SIGNATURE = "jaxsmo demo"


def _is_ours_or_free(name: str) -> bool:
    if os.path.islink(name) or not os.path.isfile(name):
        return not os.path.lexists(name)
    with open(name, "rb") as stream:
        return f"Software\0{_SIGNATURE}".encode() in stream.read(1024)


def _draw(device: str | None) -> str | None:
    """Save the two-blob example in the current folder, and return the file's name."""
    if not pictures.has_matplotlib():
        print("Install matplotlib for a picture too: pip install matplotlib", file=sys.stderr)
        return None
    X, y = make_blobs(100, centers=2, random_state=0, cluster_std=0.8)
    model = SVC(kernel="linear", device=device).fit(X, y := 2 * y - 1)
    numbered = (f"jaxsmo-demo-{number}.png" for number in itertools.count(2))
    try:
        name = next(filter(_is_ours_or_free, itertools.chain(["jaxsmo-demo.png"], numbered)))
        with pictures.picture(name, Software=_SIGNATURE) as ax:
            jaxsmo.plots.decision_boundary(model, X, y, ax=ax)
            ax.set_title(f"A linear SVM with {len(model.support_)} support vectors")
    except OSError as error:
        warnings.warn(f"the picture was not saved: {error}", stacklevel=1)
        return None
    return name


def run(options: Namespace) -> None:
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, random_state=0, stratify=y)
    model = SVC(C=10, multi_class="ovr", device=options.device)
    seconds = []
    for _ in range(2):  # the first fit includes compiling
        start = time.perf_counter()
        model.fit(X_train, y_train)
        seconds.append(time.perf_counter() - start)
    facts = {
        "task": f"{len(model.classes_)} one-vs-rest SVMs on {len(X_train):,} handwritten digits",
        "device": report.device_name(options.device),
        "test_accuracy": model.score(X_test, y_test),
        "support_vectors": len(model.support_),
        "kkt_gap": model.kkt_gap_,
        "first_fit_seconds": seconds[0],
        "seconds": seconds[1],
        "picture": _draw(options.device),
    }
    report.show(facts, options)
