"""What Triton emits for each AMD chip gives known answers in the emulator."""

import json

from processes import output_of


def test_plain_kernels_are_exact_and_planted_faults_show_on_every_chip():
    found = json.loads(output_of("-m", "emulated_kernels"))
    assert len(found) >= 7  # some versions of Triton lack gfx1030, and others gfx1250
    assert [(chip, name) for chip, findings in found.items() for name, held in findings.items() if not held] == []
