"""RoPE with a divisor for each pair, which is how a GGUF stores Llama 3's scaling."""

from dataclasses import dataclass, field

from truetile.ops.rope.spec import Rope


@dataclass(frozen=True)
class DividedRope(Rope):
    divisors: tuple[float, ...] = field(kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = zip(self.frequencies, self.divisors, strict=True)
        object.__setattr__(self, "frequencies", tuple(frequency / divisor for frequency, divisor in pairs))
