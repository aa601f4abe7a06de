"""Several devices and several processes. Each needs processes of its own, on loopback only."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples.several_hosts import own_rows
from jaxsmo import SVC

ROOT = Path(__file__).parents[2]


def launch(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=environment, cwd=ROOT, **pipes)


def outputs(*processes):
    try:
        return [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()


def report(output):
    lines = [line for line in output[0].splitlines() if line.startswith("{")]
    assert lines, output[1]
    return json.loads(lines[-1])


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_four_devices_give_the_one_device_optimum_and_share_the_work():
    flags = "--xla_force_host_platform_device_count=4"
    result = report(
        *outputs(launch("-m", "tests.solvers.scale_worker", "devices", XLA_FLAGS=flags))
    )
    for split, single, gap in result["fits"]:
        assert split == pytest.approx(single, rel=1e-5) and gap <= 1e-3
    # The rows of two fits in both precisions, and the problems of a third.
    assert len(result["shares"]) == 5
    for work in result["shares"]:
        assert len(work) == 4 and max(work) < 0.3 * sum(work)


def test_the_example_gives_both_processes_the_one_process_optimum(address):
    command = ["examples/several_hosts.py", "--coordinator", address, "--processes", "2"]
    both = outputs(*(launch(*command, "--process", str(process)) for process in range(2)))
    lines = [[line for line in out.splitlines() if line.startswith("objective")] for out, _ in both]
    assert lines[0] and lines[0] == lines[1], both
    X, y = map(np.concatenate, zip(own_rows(0, 2000), own_rows(1, 2000), strict=True))
    assert float(lines[0][0].split()[1]) == pytest.approx(
        SVC(C=10).fit(X, y).objective_[0], rel=1e-5
    )


def test_processes_share_errors_and_notice_a_death(address):
    command = ["-m", "tests.solvers.scale_worker", "hosts", address]
    survivor, _ = outputs(*(launch(*command, str(process)) for process in range(2)))
    result = report(survivor)
    for split, single, gap in result["fits"]:
        assert split == pytest.approx(single, rel=1e-5) and gap <= 1e-3
    # One process rounded its blocks differently.
    assert all(first == second for first, second in result["intercepts"])
    assert result["bad input"].startswith("Process 1:") and "NaN" in result["bad input"]
    assert "has failed or left" in result["death"]
