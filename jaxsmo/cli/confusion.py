"""Which class is taken for which, and the precision and recall that follow from it."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from jaxsmo._util.arrays import Indices

# With more classes the matrix is nearly all zeros, and only its other entries are listed.
_MOST_IN_MATRIX = 1000


class Confusion:
    """Counts of rows by their true and their predicted class."""

    def __init__(self, classes: np.ndarray) -> None:
        self.classes = classes.tolist()
        self._places = {label: place for place, label in enumerate(self.classes)}
        # Labels that are none of the classes share the place after the last.
        self._counts = Counter[tuple[int, int]]()

    def _found(self, labels: np.ndarray) -> Indices:
        codes, distinct = pd.factorize(labels)
        places = [self._places.get(label, len(self.classes)) for label in distinct.tolist()]
        return np.asarray(np.array(places)[codes])

    def add(self, predicted: np.ndarray, y: np.ndarray) -> None:
        pairs = zip(self._found(y).tolist(), self._found(predicted).tolist(), strict=True)
        self._counts.update(pairs)

    def facts(self) -> dict[str, Any]:
        """A precision or a recall with no rows to go by is `None`."""
        count = len(self.classes)
        (true, predicted), rows = np.array(list(self._counts)).T, list(self._counts.values())
        of_class, as_class, right = (
            np.bincount(places, weights, count + 1).astype(int).tolist()
            for places, weights in (
                (true, rows),
                (predicted, rows),
                (true, (true == predicted) * rows),
            )
        )
        per_class = [
            {
                "label": label,
                "rows": of_class[place],
                "predicted": as_class[place],
                "precision": right[place] / as_class[place] if as_class[place] else None,
                "recall": right[place] / of_class[place] if of_class[place] else None,
            }
            for place, label in enumerate(self.classes)
        ]
        recalls = [entry["recall"] for entry in per_class if entry["rows"]]
        facts = {
            "balanced_accuracy": sum(recalls) / len(recalls) if recalls else None,
            "rows_with_unknown_labels": of_class[count] or None,
            "per_class": per_class,
        }
        entries = sorted([*pair, n] for pair, n in self._counts.items() if pair[0] < count)
        if count > _MOST_IN_MATRIX:
            return facts | {"confusion_entries": entries}
        matrix = [[0] * count for _ in self.classes]
        for row, column, n in entries:
            matrix[row][column] = n
        return facts | {"confusion_matrix": matrix}
