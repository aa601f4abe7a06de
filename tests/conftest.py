import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from scipy import sparse

from jaxsmo.estimators import fitting

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def default_solver():
    """With JAXSMO_TEST_SOLVER=device, say, that solver takes the place of "auto" in every test."""
    solver, settings_of = os.environ.get("JAXSMO_TEST_SOLVER"), fitting.settings_for

    def with_solver(model, *arguments):
        found = settings_of(model, *arguments)
        return replace(found, solver=solver) if found.solver == "auto" else found

    with pytest.MonkeyPatch.context() as patch:
        if solver:
            patch.setattr(fitting, "settings_for", with_solver)
        yield


@pytest.fixture(scope="session")
def data_folder():
    """The benchmark data: JAXSMO_DATA, or shared/data beside the checkout."""
    folder = Path(os.environ.get("JAXSMO_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the benchmark data; set JAXSMO_DATA to its folder")
    return folder


@pytest.fixture
def kept_sparse(monkeypatch):
    """Use sparse tiles even on the tests' matrices, which are full enough to be read as dense."""
    monkeypatch.setattr("jaxsmo.engines.cpu.sparse._EMPTIEST", 0)


@pytest.fixture(params=["array", "densified", "sparse"])
def form(request):
    """What puts an array into each of the forms in which rows are held."""
    if request.param == "sparse":
        request.getfixturevalue("kept_sparse")
    return np.asarray if request.param == "array" else sparse.csr_matrix
