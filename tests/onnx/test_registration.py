"""What is imported when, which shows only in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import jaxsmo

REGISTERED = "from jaxsmo import SVC; assert skl2onnx.get_model_alias(SVC) == 'JaxsmoSVC'"


def run_python(script):
    environment = os.environ | {"PYTHONPATH": str(Path(jaxsmo.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_one_import_lets_skl2onnx_know_our_models():
    run_python(f"import jaxsmo.onnx.converters, skl2onnx; {REGISTERED}")


def test_an_export_passes_on_no_warning_from_its_imports():
    run_python(
        "import warnings; from jaxsmo import SVC, to_onnx; model = SVC().fit([[0], [1]], [0, 1]);"
        "warnings.simplefilter('error', UserWarning); to_onnx(model)"
    )


def test_only_a_conversion_imports_onnx():
    run_python(
        "import sys, jaxsmo.cli.export; from jaxsmo import to_onnx;"
        "assert not {'onnx', 'skl2onnx'} & set(sys.modules)"
    )
