"""Which tests a command line asks for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from truetile.errors import InputError

_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", re.ASCII)
_MOST = 1000


@dataclass(frozen=True)
class Trial:
    """Each stream has `depth` tokens cached, prefills `prompt` more, and then runs `generated` steps of one token."""

    prompt: int
    generated: int
    depth: int = 0
    streams: int = 1

    @property
    def name(self) -> str:
        parts = [f"{kind}{count}" for kind, count in (("pp", self.prompt), ("tg", self.generated)) if count]
        return "+".join(parts) + (f" @ d{self.depth}" if self.depth else "")

    @property
    def tokens(self) -> int:
        """How many are timed."""
        return self.streams * (self.prompt + self.generated)

    @property
    def length(self) -> int:
        """Of a stream at its end, with the token that its last step samples."""
        return self.depth + self.prompt + self.generated + 1


def trials_of(
    prompts: Sequence[str],
    generations: Sequence[str],
    pairs: Sequence[str],
    depths: Sequence[str],
    streams: Sequence[str],
) -> list[Trial]:
    """Every combination, once each, from the texts given for -p, -n, -pg, -d and --streams."""
    sizes = [(count, 0) for count in numbers("-p", prompts)] + [(0, count) for count in numbers("-n", generations)]
    sizes = [size for size in (*sizes, *map(_pair, pairs)) if any(size)]
    if not sizes:
        raise InputError("-p and -n are both 0, which leaves no test: raise one, or add -pg")
    grid = product(numbers("-d", depths), numbers("--streams", streams, least=1), sizes)
    trials = [Trial(*size, depth, count) for depth, count, size in islice(grid, _MOST + 1)]
    if len(trials) > _MOST:
        raise InputError(f"the lists combine to over {_MOST:,} tests: shorten them")
    return list(dict.fromkeys(trials))


def numbers(flag: str, texts: Sequence[str], least: int = 0) -> list[int]:
    """A long range is cut where it still makes too many tests, even if it starts at 0, which may make none."""
    found = [number for text in texts for item in text.split(",") for number in islice(_range(flag, item), _MOST + 2)]
    if min(found, default=least) < least:
        raise InputError(f"{flag} must be {least} or more, and holds {min(found)}")
    return found


def _range(flag: str, text: str) -> Iterator[int]:
    match = _RANGE.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{flag} takes a list of N, FIRST-LAST, FIRST-LAST+STEP or FIRST-LAST*FACTOR, not {text!r}")
    number, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    factor, step = (step, 0) if match[3] == "*" else (1, step)
    if last < number or number * factor + step <= number:
        raise InputError(f"{flag} has the range {text!r}, which does not rise: write one such as 128-1024*2")
    while number <= last:
        yield number
        number = number * factor + step


def _pair(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"(\d{1,9}),(\d{1,9})", text, re.ASCII)) is None:
        raise InputError(f"-pg takes two counts, such as 512,128, not {text!r}")
    return int(match[1]), int(match[2])
