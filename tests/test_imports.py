"""What loads without torch, and what works without Triton."""

from pathlib import Path

import pytest
from processes import output_of

import truetile

PLANNERS = [f"truetile.ops.{path.parent.name}.plan" for path in Path(truetile.__file__).parent.glob("ops/*/plan.py")]
NO_TRITON = "import sys; sys.modules['triton'] = None\n"


def runtimes_loaded_by(code):
    report = "\nimport sys; print('loaded:', *sorted({'torch', 'triton'} & set(sys.modules)))"
    return output_of("-c", code + report).rpartition("loaded:")[2].split()


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"], ["--version"]], ids=" ".join)
def test_the_package_and_its_help_load_no_runtime(arguments):
    assert runtimes_loaded_by(f"import truetile.cli; assert truetile.cli.run({arguments}) == 0") == []


def test_planners_load_no_runtime():
    assert "truetile.ops.sample.plan" in PLANNERS
    assert runtimes_loaded_by(f"import {', '.join(PLANNERS)}") == []


def test_an_op_loads_torch_on_first_use():
    assert "torch" in runtimes_loaded_by("import truetile; truetile.sample")


def test_every_name_the_references_and_doctor_work_without_triton():
    code = """
import torch, truetile.cli
from truetile import *
assert sample(torch.eye(2)).tolist() == [0, 1]
sys.exit(truetile.cli.run(["doctor"]))
"""
    said = output_of("-c", NO_TRITON + code, CUDA_VISIBLE_DEVICES="")
    assert "not installed" in said and "the PyTorch references, on the CPU" in said


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(truetile, "nothing")
