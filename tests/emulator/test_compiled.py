"""What Triton emits for each AMD chip gives known answers in the emulator."""

import json

from processes import output_of, python

ELSEWHERE = """
import torch
from emulated_kernels import emulating, lookup, running_sums, start
x = torch.zeros(512, dtype=torch.int32, device="meta")
with emulating(lookup("gfx1151")):
    start(running_sums, 1, x, x, x)
"""


def test_plain_kernels_are_exact_and_planted_faults_show_on_every_chip():
    found = json.loads(output_of("-m", "emulated_kernels"))
    assert len(found) >= 7  # some versions of Triton lack gfx1030, and others gfx1250
    assert [(chip, name) for chip, findings in found.items() for name, held in findings.items() if not held] == []


def test_a_tensor_that_is_not_on_the_cpu_is_refused():
    finished = python("-c", ELSEWHERE)
    assert "only the CPU's can be emulated" in finished.stderr
