"""The linear kernel, whose products go through w = Σ βⱼ xⱼ and need no kernel values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo.gram.base import MatVec
from jaxsmo.gram.tiled import FEW, TiledGram, tiles


class LinearGram(TiledGram):
    def terms(self, columns: Indices, weights: Floats) -> Iterator[list[tuple[Any, Floats]]]:
        yield [(self.right.combine(columns, weights[:, None], 1), np.ones(1, self.dtype))]

    def times(self, product: MatVec) -> Floats:
        rows, columns, weights = product
        matrix = weights[:, None] if weights.ndim == 1 else weights
        out = np.empty((matrix.shape[1], len(rows)))
        panels = (
            [(part, size, self.right.combine(columns, matrix[:, part], size))]
            for part, size in tiles(len(out), (1 if len(out) == 1 else FEW,))
        )
        self._fill(out, panels, rows)
        return out[0] if weights.ndim == 1 else out.T

    def _times_together(self, products: list[MatVec]) -> list[Floats]:
        return [self.times(product) for product in products]
