"""Picks the class that computes a kernel's values on rows of a given form."""

from jaxsmo.engines.cpu.dense import LoopedGram
from jaxsmo.engines.cpu.threaded import ThreadedGram
from jaxsmo.gram.linear import LinearGram
from jaxsmo.gram.sparse import SparseRows
from jaxsmo.gram.tiled import Rows, TiledGram
from jaxsmo.gram.wide import WideGram
from jaxsmo.kernels import Kernel, Linear


class LoopedLinearGram(LinearGram, LoopedGram):
    """The linear kernel's products, with the blocks of a `LoopedGram`."""


def tiled_gram(kernel: Kernel, left: Rows, right: Rows) -> TiledGram:
    """Return the matrix of `kernel` between `left` rows and `right` columns."""
    kind: type[TiledGram] = TiledGram
    if WideGram.suits(kernel, left) and WideGram.suits(kernel, right):
        kind = WideGram
    elif isinstance(kernel, Linear):
        kind = LoopedLinearGram if LoopedGram.suits(left) else LinearGram
    elif LoopedGram.suits(left):
        kind = LoopedGram
    elif isinstance(left, SparseRows):
        kind = ThreadedGram
    return kind(kernel, left, right)
