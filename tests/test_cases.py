"""Every op's cases: the first three gates of `check`, and the references."""

import pytest
import torch

from truetile.ops.case import relative_error, same_bits
from truetile.ops.registry import all_cases, under_each_plan
from truetile.runtime.compiling import compiling_ahead
from truetile.tools.check.gates import run_gates

CASES = all_cases()
INTERPRETED_PLANS = 3  # a GPU runs them all


@pytest.mark.parametrize("name", CASES)
def test_kernel_is_right_keeps_its_bits_and_writes_only_its_output(name, device):
    trial = CASES[name].build(device)
    if device.type == "cuda":
        with compiling_ahead():
            list(under_each_plan(trial))
        faults = run_gates(trial, repeats=3)
    else:
        faults = run_gates(trial, INTERPRETED_PLANS)
    assert not any(faults.values()), faults


@pytest.mark.parametrize("name", CASES)
def test_reference_is_right(name, references, poisoned):
    trial = CASES[name].build(torch.device("cpu"))
    for result, exact in zip(trial.run(), trial.exact(), strict=True):
        assert relative_error(result, exact) <= trial.tolerance


@pytest.mark.parametrize("name", CASES)
def test_autocast_changes_no_bit_of_a_reference(name, references):
    trial = CASES[name].build(torch.device("cpu"))
    plain = trial.run()
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert all(same_bits(a, b) for a, b in zip(plain, trial.run(), strict=True))
            assert torch.is_autocast_enabled("cpu")
