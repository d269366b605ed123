"""Compiles the ops' cases for chips that need not be present, and reports what each kernel uses.

python -m truetile.tools.offline --arch gfx1151 --arch sm_80 --all-plans rope
"""

import argparse
import json
import sys
from dataclasses import asdict

import torch

from truetile.arch import lookup
from truetile.errors import TruetileError, UnsupportedError
from truetile.ops.registry import select_cases
from truetile.tools.check.fitting import Report, fit

DEFAULT_CHIPS = ("gfx942", "gfx1151", "gfx1201", "sm_90")


def _line(chip: str, case: str, report: Report) -> str:
    figures = (
        f"{chip:8}{case:44} {report.kernel:24}{report.warps:3} warps{report.shared_bytes:7} B shared"
        f"{report.registers:4} registers{report.spilled_bytes:5} B spilled"
    )
    return "\n  FAULT: ".join([figures, *report.faults])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m truetile.tools.offline", description=__doc__.splitlines()[0])
    parser.add_argument("prefix", nargs="?", default="", help="compile only the cases whose op/name starts with this")
    parser.add_argument("--arch", action="append", help=f"a chip; may be repeated (default: {' '.join(DEFAULT_CHIPS)})")
    parser.add_argument("--all-plans", action="store_true", help="compile every candidate, not only the default")
    parser.add_argument("--json", action="store_true", help="print one JSON object a binary")
    options = parser.parse_args()
    faulty = False
    try:
        cases, cpu = select_cases(options.prefix), torch.device("cpu")
        for arch in [lookup(name) for name in options.arch or DEFAULT_CHIPS]:
            for name, case in cases.items():
                try:
                    reports = fit(case.build(cpu), cpu, arch, case.aligned, None if options.all_plans else 0)
                except UnsupportedError as error:
                    print(f"{arch.name} {name} is skipped: {error}", file=sys.stderr)
                    continue
                for report in reports:
                    record = {"arch": arch.name, "case": name} | asdict(report)
                    print(json.dumps(record) if options.json else _line(arch.name, name, report), flush=True)
                    faulty |= bool(report.faults)
    except TruetileError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
