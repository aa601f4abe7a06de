import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_folder():
    """The benchmark data: JAXSMO_DATA, or shared/data beside the checkout."""
    folder = Path(os.environ.get("JAXSMO_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the benchmark data; set JAXSMO_DATA to its folder")
    return folder
