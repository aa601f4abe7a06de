"""Every case of the benchmark, and how some are chosen by name."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from experiments.benchmark.data import Clusters, Stored

TOL = 1e-3

# The likely fastest peer goes first, so that a slow one can be cut off early.
_LARGE = ("cuML", "intelex", "scikit-learn")
_SMALL = ("scikit-learn", "cuML", "intelex")
_WRAPPED = ("cuML", "intelex", "intelex 2 jobs", "scikit-learn")
_SEARCHED = ("scikit-learn", "cuML", "intelex 2 jobs")


@dataclass(frozen=True)
class Case:
    """One timed call, made by jaxsmo and by each of its `peers`."""

    name: str
    data: Stored | Clusters
    params: dict[str, Any]  # of the model, for every contestant
    model: str = "SVC"
    task: str = "fit"  # a key of `tasks.TASKS`
    options: dict[str, Any] = field(default_factory=dict)  # of the task
    own: dict[str, Any] = field(default_factory=dict)  # parameters for jaxsmo alone
    dtype: str | None = None  # of the rows that every contestant gets, in place of its own
    peers: tuple[str, ...] = _LARGE
    baseline: str | None = None  # the case with whose time this one's is compared
    groups: tuple[str, ...] = ()


def _grouped(groups: str, *cases: Case) -> list[Case]:
    return [replace(case, groups=(*groups.split(), *case.groups)) for case in cases]


def _rbf(C: float, gamma: float) -> dict[str, Any]:
    return {"C": C, "gamma": gamma}


def _ovr(case: Case, *groups: str) -> Case:
    params = case.params | {"multi_class": "ovr"}
    return replace(case, name=f"{case.name}-ovr", params=params, peers=_WRAPPED, groups=groups)


def _powers(first: int, last: int) -> list[float]:
    return [2.0**power for power in range(first, last + 1, 2)]


_ACCELERATOR = ("accelerator",)
_CADATA = Stored("cadata", "std", target="/1e5")
_ABALONE = Stored("abalone", "std")
_A9A = Case("a9a", Stored("a9a"), _rbf(1, 0.05), groups=_ACCELERATOR)
_IJCNN1 = Case("ijcnn1", Stored("ijcnn1"), _rbf(32, 2), groups=_ACCELERATOR)
_COD_RNA = Case("cod-rna", Stored("cod-rna-zscored"), _rbf(8, 0.25))
_LETTER = Case("letter", Stored("letter", "pm1"), _rbf(16, 4), peers=_SMALL)
_MNIST = Case("mnist", Stored("mnist10k", "/255"), _rbf(10, 0.02))
_FASHION = Case("fashion", Stored("fashion-mnist", "/255"), _rbf(10, 0.01), groups=_ACCELERATOR)
_PARITY = Case("fashion-parity", Stored("fashion-mnist", "/255", 15_000, "parity"), _rbf(10, 0.01))
_HEART = Case("heart", Stored("heart_scale"), _rbf(1, 1 / 13), peers=_SMALL)
_SVMGUIDE1 = Case("svmguide1", Stored("svmguide1", "pm1"), _rbf(2, 2), peers=_SMALL)
_SATIMAGE = Case("satimage", Stored("satimage", "pm1"), _rbf(16, 1), peers=_SMALL)


def _main() -> Iterator[Case]:
    yield from _grouped(
        "binary",
        _A9A,
        Case("w8a", Stored("w8a"), _rbf(5, 0.05)),
        _IJCNN1,
        _COD_RNA,
        _PARITY,
    )
    shuttle = Case("shuttle", Stored("shuttle", "pm1"), _rbf(2048, 8), peers=_SMALL)
    yield from _grouped("one-vs-one", _LETTER, shuttle, _MNIST, _FASHION)
    letter = replace(_ovr(_LETTER, *_ACCELERATOR), peers=(*_SMALL, "intelex 2 jobs"))
    yield from _grouped("one-vs-rest", letter, _ovr(_MNIST))
    yield Case("cadata", _CADATA, _rbf(10, 0.25), "SVR", groups=("regression",))
    nu, first_rows = {"nu": 0.1, "gamma": 2}, Stored("ijcnn1", rows=20_000)
    yield Case("ijcnn1-novelty", first_rows, nu, "OneClassSVM", groups=("one-class",))
    yield from _grouped(
        "nu",
        Case("ijcnn1-nu", Stored("ijcnn1"), nu, "NuSVC"),
        Case("cadata-nu", _CADATA, {"nu": 0.5} | _rbf(10, 0.25), "NuSVR"),
    )
    yield Case("reuters", Stored("reuters", is_sparse=True), _rbf(10, 0.5), groups=("sparse",))
    linear, peers = {"kernel": "linear", "C": 0.05}, ("LinearSVC", *_LARGE)
    yield Case("a9a-linear", Stored("a9a"), linear, peers=peers, groups=("linear",))
    dna = Case("dna", Stored("dna"), _rbf(8, 2**-6))
    yield from _grouped("small", _HEART, _SVMGUIDE1, dna, _SATIMAGE)
    grid = {"grid": {"C": _powers(-1, 9), "gamma": _powers(-5, 3)}}
    scaled = {"grid": {"C": _powers(0, 6), "gamma": _powers(-7, -3)}, "has_scaler": True}
    yield from _grouped(
        "batched",
        Case("grid", _SVMGUIDE1.data, {}, task="grid", options=grid, peers=_SEARCHED),
        Case("satimage-grid", Stored("satimage"), {}, task="grid", options=scaled, peers=_SEARCHED),
        Case("permutation", _HEART.data, {}, task="permutation", peers=_SEARCHED),
    )


def _prediction() -> Iterator[Case]:
    for case in (_A9A, _LETTER, _MNIST, _FASHION):
        name, peers = f"{case.name}-predict", ("cuML", "intelex")
        yield Case(name, case.data, case.params, task="predict", peers=peers)
    for case in (_HEART, _SVMGUIDE1, _LETTER):
        name = f"{case.name}-one-row"
        yield Case(name, case.data, case.params, task="predict one", peers=("scikit-learn",))


def _precision() -> Iterator[Case]:
    for name, data, params in (
        ("ijcnn1", _IJCNN1.data, _IJCNN1.params),
        ("shuttle", Stored("shuttle", "pm1", target="largest class"), _rbf(2048, 8)),
        ("svmguide1", _SVMGUIDE1.data, _rbf(32768, 2)),
    ):
        yield Case(f"{name}-precise", data, params, peers=("intelex float64",))


def _held_out() -> Iterator[Case]:
    """Sets that nothing is tuned on, to check that a gain is general."""
    yield Case("usps", Stored("usps"), _rbf(8, 2**-7))
    yield Case("pendigits", Stored("pendigits", "pm1"), _rbf(8, 0.5), peers=_SMALL)
    yield Case("abalone", _ABALONE, _rbf(10, 0.125), "SVR")
    yield Case("cpusmall", Stored("cpusmall", "std"), _rbf(100, 0.1), "SVR")
    yield Case("svmguide3", Stored("svmguide3", "pm1"), _rbf(128, 0.125), peers=_SMALL)
    yield Case("sector", Stored("sector", is_sparse=True), _rbf(10, 0.5))


def _everyday() -> Iterator[Case]:
    """Calls as people commonly make them: embeddings, pipelines, small data and short scripts."""
    embeddings = Stored("debian-minilm", "unit")
    minilm = Case("minilm", embeddings, {"C": 3}, dtype="float32")
    yield minilm
    yield Case("minilm-svr", replace(embeddings, target="size"), {}, "SVR", dtype="float32")
    yield replace(minilm, name="minilm-probability", task="probability")
    yield Case("letter-500", Stored("letter", "pm1", rows=500), _rbf(16, 1), peers=_SMALL)
    scaled = {"has_scaler": True}
    yield Case(
        "scaled-permutation",
        Stored("heart_scale", includes_test=True),
        {},
        task="permutation",
        options=scaled | {"n_permutations": 200, "scoring": "roc_auc"},
        peers=_SEARCHED,
    )
    data, task = Stored("svmguide3", rows=1000), "leave one out"
    yield Case("scaled-leave-one-out", data, {}, task=task, options=scaled, peers=_SEARCHED)
    for rows in (1000, 10_000):
        data = Stored("a9a", rows=rows)
        yield Case(f"script-{rows}", data, _A9A.params, task="script", peers=_SMALL)


def _liblinear() -> Iterator[Case]:
    """`LinearSVC` and `LinearSVR` at their defaults, on text and embeddings."""
    peers, text = (
        ("LIBLINEAR dual", "LIBLINEAR primal"),
        Stored("debian-text", "tf-idf", is_sparse=True),
    )
    case = Case("text-linear", text, {}, "LinearSVC", "linear", peers=peers)
    yield case
    for name in ("sector", "reuters"):
        yield replace(case, name=f"{name}-linear", data=Stored(name, is_sparse=True))
    minilm = replace(
        case, name="minilm-linear", data=Stored("debian-minilm", "unit"), dtype="float32"
    )
    yield minilm
    sizes, tube = Stored("debian-minilm", "unit", target="size"), {"epsilon": 0.1}
    yield replace(
        minilm,
        name="minilm-linear-svr",
        data=sizes,
        params=tube,
        model="LinearSVR",
        peers=peers[:1],
    )
    grid = {"grid": {"C": [0.03, 0.1, 0.3, 1, 3, 10]}}
    yield replace(case, name="text-linear-grid", task="linear grid", options=grid)
    tenth = replace(case, name="text-linear-tenth", data=replace(text, rows=4500))
    yield replace(tenth, baseline=case.name)


def _sweep() -> Iterator[Case]:
    """C from 0.01 to 10,000, and gamma two decades either side of a good value."""
    middling = Case("a9a", Stored("a9a", rows=8000), _A9A.params)
    centres = (_SVMGUIDE1, _SATIMAGE, Case("abalone", _ABALONE, _rbf(10, 0.125), "SVR"), middling)
    for case, C, factor in itertools.product(centres, (0.01, 1, 100, 10_000), (0.01, 1, 100)):
        gamma = factor * case.params["gamma"]
        yield replace(case, name=f"sweep-{case.name}-C{C:g}-g{gamma:g}", params=_rbf(C, gamma))


def _clusters(name: str, data: Clusters, **changes: Any) -> Case:
    return Case(name, data, _rbf(1, 1 / data.columns), **changes)


def _growth() -> Iterator[Case]:
    base = Clusters(10_000, 20, classes=3)
    yield _clusters("growth-base", base)
    for axis in ("rows", "columns", "classes"):
        larger = replace(base, **{axis: 10 * getattr(base, axis)})
        yield _clusters(f"growth-{axis}", larger, baseline="growth-base")


def _compilation() -> Iterator[Case]:
    data = Clusters(20_000, 20)
    yield _clusters("refits", data, task="refits", peers=())
    yield _clusters("twenty-sizes", data, task="sizes", peers=())


def _interfaces() -> Iterator[Case]:
    """The other ways to train, each on a small and a large input."""
    for size, data in (("small", _HEART.data), ("large", Stored("a9a", rows=10_000))):
        yield Case(f"function-{size}", data, _A9A.params, task="function", peers=_SMALL)
        yield Case(f"smo-{size}", data, {"kernel": "linear", "C": 0.05}, task="smo", peers=_SMALL)
    for size, data in (("small", _HEART.data), ("large", _A9A.data)):
        yield Case(f"command-{size}", data, _A9A.params, task="command", peers=("svm-train",))


def _functions() -> Iterator[Case]:
    """`fit_svc` inside a caller's `jit`, `vmap` and `grad`."""
    large = {
        "a9a": _A9A,
        "a9a-10000": replace(_A9A, data=Stored("a9a", rows=10_000)),
        "cod-rna": _COD_RNA,
        "ijcnn1": _IJCNN1,
        "fashion-parity": _PARITY,
    }
    for name, case in large.items():
        alone = Case(f"jit-{name}", case.data, case.params, task="jit")
        yield alone
        for kind, options in (("vmap", {"values_of_C": 4}), ("grad", {"has_gradient": True})):
            yield replace(
                alone, name=f"{kind}-{name}", options=options, peers=(), baseline=alone.name
            )
    for rows, columns in itertools.product((1000, 2000, 4000), (5, 20, 200, 2000)):
        peers = _SMALL if columns < 100 else _LARGE
        data = Clusters(rows, columns, test_rows=1000)
        yield _clusters(f"jit-{rows}x{columns}", data, task="jit", peers=peers)


def _quick() -> Iterator[Case]:
    """Tiny cases that show whether the harness works."""
    data = Clusters(300, 5, classes=3, test_rows=200)
    yield _clusters("quick-fit", data, peers=("scikit-learn",))
    yield _clusters("quick-predict", data, task="predict", peers=("scikit-learn",))


CASES = [
    *_grouped("main", *_main()),
    *_grouped("prediction", *_prediction()),
    *_grouped("precision", *_precision()),
    *_grouped(
        "memory",
        replace(
            _FASHION, name="fashion-cache", own={"cache_size": 1000}, baseline="fashion", groups=()
        ),
        _clusters("half-million", Clusters(500_000, 20), peers=()),
    ),
    *_grouped("held-out", *_held_out()),
    *_grouped("everyday", *_everyday()),
    *_grouped("liblinear", *_liblinear()),
    *_grouped("sweep", *_sweep()),
    *_grouped("growth", *_growth()),
    *_grouped("compilation", *_compilation()),
    *_grouped("interfaces", *_interfaces()),
    *_grouped("functions", *_functions()),
    *_grouped(
        "accelerator",
        _ovr(_FASHION),
        Case(
            "searchlight",
            Clusters(200, 1000, distance=12, test_rows=200),
            _rbf(1, 1 / 30),
            task="searchlight",
            options={"count": 10_000, "columns": 30},
            peers=("scikit-learn",),
        ),
        _clusters("million", Clusters(1_000_000, 50)),
    ),
    *_grouped("quick", *_quick()),
]


def select(words: Sequence[str]) -> list[Case]:
    """Return the cases that any word names: a case, a group, or a pattern such as `a9a*`."""
    chosen: dict[str, Case] = {}
    for word in words:
        found = [case for case in CASES if word in case.groups or fnmatchcase(case.name, word)]
        if not found:
            raise ValueError(f"No case or group is called {word!r}. --list shows them.")
        chosen |= {case.name: case for case in found}
    return list(chosen.values())
