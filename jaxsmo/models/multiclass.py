"""How several classes are coded as binary problems, and how the scores are put back together."""

import functools

import numpy as np
from scipy import sparse

from jaxsmo._util.arrays import Floats, Indices


@functools.lru_cache(8)
def class_pairs(classes: int) -> tuple[Indices, Indices]:
    """Return the one-vs-one problems' (p,) first and second classes. The first is positive."""
    first, second = np.triu_indices(classes, 1)
    return first, second


@functools.lru_cache(8)
def _incidence(classes: int) -> sparse.csr_array:
    """Return the (k, p) matrix with +1 at each pair's first class and −1 at its second."""
    first, second = class_pairs(classes)
    pairs = np.arange(len(first))
    signs = np.repeat([1.0, -1.0], len(pairs))
    return sparse.csr_array((signs, (np.r_[first, second], np.r_[pairs, pairs])))


def pairs_of(label: int, classes: int) -> Indices:
    """Return the k − 1 problems in which a class takes part, in the order of its opponents."""
    incidence = _incidence(classes)
    return np.asarray(incidence.indices[incidence.indptr[label] : incidence.indptr[label + 1]])


def rows_of_pairs(labels: Indices, classes: int) -> Indices:
    """Return the rows of each pair of classes in order, one pair after another."""
    # NumPy sorts integers of up to 16 bits by radix.
    table = _incidence(classes).indices.astype(np.min_scalar_type(classes * (classes - 1) // 2))
    pairs = table.reshape(classes, classes - 1)[labels].ravel()
    return np.asarray(pairs.argsort(kind="stable") // (classes - 1))


def count_votes(first_wins: np.ndarray, classes: int) -> Floats:
    """Turn (n, p) outcomes into (n, k) votes."""
    # Class c is the second of c pairs, and holds those votes unless the first takes them.
    return np.asarray((_incidence(classes) @ first_wins.T.astype(float)).T + np.arange(classes))


def votes_with_confidence(scores: Floats, classes: int) -> Floats:
    """Return scikit-learn's (n, k) scores: votes, plus a confidence that can only break ties."""
    confidence = (_incidence(classes) @ scores.T).T
    return np.asarray(count_votes(scores >= 0, classes) + confidence / (3 * (abs(confidence) + 1)))
