"""DPP: modifiers that make an instruction take its first source from another lane."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from truetile.emulator.memory import Array
from truetile.emulator.syntax import Instruction
from truetile.emulator.waves import Waves

_NO_LANE = -1

# From each lane's number and the modifier's value, the lane that it reads. A row is 16 lanes.
_PATTERNS: dict[str, Callable[..., Array]] = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "dpp8": lambda lane, order: lane & ~7 | np.array(order)[lane & 7],
    "row_shl": lambda lane, by: np.where(lane % 16 + by < 16, lane + by, _NO_LANE),
    "row_shr": lambda lane, by: np.where(lane % 16 >= by, lane - by, _NO_LANE),
    "row_ror": lambda lane, by: lane & ~15 | (lane - by) & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, mask: lane ^ mask,
    "row_share": lambda lane, which: lane & ~15 | which,
    "row_newbcast": lambda lane, which: lane & ~15 | which,
    "row_bcast": lambda lane, last: np.where(lane > last, (lane & ~last) - 1, _NO_LANE),
}


@dataclass(frozen=True)
class DataParallel:
    source: Array  # for each lane
    chosen: Array  # the lanes that the row and bank masks leave on
    reads_disabled: bool  # a lane that EXEC disables is still a source
    zero_for_none: bool  # a lane without a source reads zero, and is otherwise not written

    @classmethod
    def of(cls, instruction: Instruction) -> Self | None:
        name = next((name for name in instruction.modifiers if name in _PATTERNS), None)
        if name is None:
            return None
        lane, modifier = np.arange(instruction.target.lanes), instruction.modifier
        chosen = modifier("row_mask", 15) >> lane // 16 & modifier("bank_mask", 15) >> lane // 4 % 4 & 1 == 1
        zero_for_none = modifier("bound_ctrl") is not None or name == "dpp8"
        return cls(_PATTERNS[name](lane, modifier(name)), chosen, bool(modifier("fi")), zero_for_none)

    def reading(self, read: Callable[[Waves], Array]) -> Callable[[Waves], Array]:
        return lambda waves: read(waves).take(self.source, 1) * self._has_source(waves)

    def writing(self, write: Callable[[Waves, Array], None]) -> Callable[[Waves, Array], None]:
        if self.zero_for_none and self.chosen.all():
            return write

        def write_some(waves: Waves, values: Array) -> None:
            lanes = waves.lanes
            waves.lanes = waves.enabled() & self.chosen & (self.zero_for_none | self._has_source(waves))
            write(waves, values)
            waves.lanes = lanes

        return write_some

    def _has_source(self, waves: Waves) -> Array:
        exists = self.source != _NO_LANE
        return exists if waves.lanes is None or self.reads_disabled else exists & waves.lanes[:, self.source]
