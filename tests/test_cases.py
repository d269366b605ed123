"""Every op's cases: right against float64, and the same bits under every plan."""

import pytest
import torch

from truetile.ops.case import relative_error, same_bits
from truetile.ops.registry import all_cases, under_each_plan
from truetile.runtime.compiling import compiling_ahead

CASES = all_cases()
INTERPRETED_PLANS = 3  # a GPU runs them all


@pytest.mark.parametrize("name", CASES)
def test_kernel_is_right_and_every_plan_gives_its_bits(name, device, poisoned):
    trial = CASES[name].build(device)
    if device.type == "cuda":
        with compiling_ahead():
            list(under_each_plan(trial))
    runs = under_each_plan(trial, None if device.type == "cuda" else INTERPRETED_PLANS)
    _, default = next(runs)
    for result, exact in zip(default, trial.exact(), strict=True):
        assert relative_error(result, exact) <= trial.tolerance
    for plan, outputs in runs:
        assert all(same_bits(a, b) for a, b in zip(default, outputs, strict=True)), plan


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
