import json
import shlex
from typing import NamedTuple

import jax  # noqa: F401 (with JAX loaded, `main` leaves the settings of this process alone)
import pytest

from jaxsmo.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def facts(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as end:
            status = end.code
        return Result(status, *capsys.readouterr())

    return run_command
