"""Follows the paths through a kernel's PTX, to see that it waits where it must."""

import re
from collections.abc import Callable, Iterator

# A prefetch into L2 is no access: it returns nothing, and L2 sees every later write.
_GLOBAL_ACCESS = re.compile(r"\b(?:ld|ldu|st|atom|red|cp|tensormap)\.(?!async\.bulk\.prefetch)\S*global\b")
# Labels without a $ belong to spin loops in inline assembly, which end where they stand.
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+(\$[\w$]+)")
_LEAVES = re.compile(r"bra(?:\.uni)?\s+\$|(?:ret|exit)\b")  # with no predicate in front, the next line is not reached
# Specialised warps sleep on this barrier until the main ones hand them work, so they inherit the main ones' wait.
_HANDOVER = re.compile(r"barrier\.sync\s+1;")
_AWAITS_INPUTS = re.compile(r"griddepcontrol\.wait")
_READS_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{")
_AWAITS_PRODUCTS = re.compile(r"wgmma\.wait_group\S*\s+0;")


def waits_first(ptx: str) -> bool:
    """Whether the kernel waits for earlier ones, and no path from its entry touches global memory before that."""
    paths = _Paths(ptx)
    reached = [paths.lines[n] for n in paths.after(0, lambda line: _AWAITS_INPUTS.match(line) or _HANDOVER.match(line))]
    return any(map(_AWAITS_INPUTS.match, reached)) and not any(map(_GLOBAL_ACCESS.search, reached))


def leaves_operands_in_flight(ptx: str) -> bool:
    """Whether a wgmma whose operand is in registers can be reached again before every wgmma has been waited for."""
    paths = _Paths(ptx)
    products = (number for number, line in enumerate(paths.lines) if _READS_REGISTERS.match(line))
    return any(number in paths.after(number, _AWAITS_PRODUCTS.match) for number in products)


class _Paths:
    def __init__(self, ptx: str) -> None:
        self.lines = [line.partition("//")[0].strip() for line in ptx[ptx.index(".entry") :].splitlines()]
        self.labels = {line[:-1]: number for number, line in enumerate(self.lines) if line.endswith(":")}

    def after(self, start: int, ends: Callable[[str], object]) -> set[int]:
        """The lines that can follow `start`, up to and including those that end a path."""
        reached, ahead = set(), list(self._next(start))
        while ahead:
            if (number := ahead.pop()) not in reached:
                reached.add(number)
                if not ends(self.lines[number]):
                    ahead += self._next(number)
        return reached

    def _next(self, number: int) -> Iterator[int]:
        yield from (self.labels[target] for target in _BRANCH.findall(self.lines[number]))
        if not _LEAVES.match(self.lines[number]) and number + 1 < len(self.lines):
            yield number + 1
