"""Each op's call, with the problems that its launcher would build from the tensors. Tests hold the two together."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from truetile.arch import Arch
from truetile.errors import InputError
from truetile.numerics import attention_numerics, packed_segment_depth
from truetile.ops.attention import plan as attention
from truetile.ops.embed import plan as embed
from truetile.ops.gate import plan as gate
from truetile.ops.linear import plan as linear
from truetile.ops.linear import tiles
from truetile.ops.moe import plan as moe
from truetile.ops.norm import plan as norm
from truetile.ops.rope import plan as rope
from truetile.ops.rope.spec import LARGEST_HEAD
from truetile.ops.sample import plan as sample
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.tools.explain.call import Call, Question, choice, count
from truetile.tools.explain.delta_net import DeltaNet
from truetile.tools.explain.formats import DENSE, format_named, is_cheap, weight_name


@dataclass(frozen=True, kw_only=True)
class Rope(Call):
    op = main_launch = "rope"

    tokens: int
    q_heads: int
    kv_heads: int = count(least=0)
    head_size: int = count(least=2, most=LARGEST_HEAD)
    rotary_size: int = 0
    cache: bool = False  # rope_and_cache

    def __post_init__(self) -> None:
        self._settle(rotary_size=self.rotary_size or self.head_size)
        if self.rotary_size % 2 or self.rotary_size > self.head_size:
            raise InputError(f"rotary_size must be even and at most head_size, and is {self.rotary_size}")

    def questions(self, arch: Arch) -> Iterator[Question]:
        sizes = self.tokens, self.q_heads, self.kv_heads, self.head_size, self.rotary_size
        yield Question("rope", rope.planner, rope.Problem(*sizes, self.element_bytes, self.cache))


@dataclass(frozen=True, kw_only=True)
class Norm(Call):
    op = main_launch = "norm"

    rows: int = 1
    width: int

    def questions(self, arch: Arch) -> Iterator[Question]:
        yield Question("norm", norm.planner, norm.Problem(self.width))


@dataclass(frozen=True, kw_only=True)
class Gate(Call):
    op = main_launch = "gate"

    tokens: int = 1
    groups: int = 1
    width: int
    shared: bool = False  # a shared expert's: one gate for each group, and a sum

    def questions(self, arch: Arch) -> Iterator[Question]:
        yield Question("gate", gate.planner, gate.Problem(self.width))


@dataclass(frozen=True, kw_only=True)
class Embed(Call):
    op = main_launch = "embed"

    tokens: int = 1
    hidden: int
    format: str = DENSE

    def __post_init__(self) -> None:
        self._settle(format=format_named("format", self.format, self.hidden))

    def questions(self, arch: Arch) -> Iterator[Question]:
        yield Question("embed", embed.PLANNER, embed.Problem(self.hidden))


@dataclass(frozen=True, kw_only=True)
class Sample(Call):
    op = main_launch = "sample"

    dtype: str = choice("float32", "bfloat16", "float16")
    rows: int = 1
    vocabulary: int = count(most=sample.LARGEST_VOCABULARY)

    def questions(self, arch: Arch) -> Iterator[Question]:
        yield Question("sample", sample.planner, sample.Problem(self.vocabulary))


@dataclass(frozen=True, kw_only=True)
class Linear(Call):
    op, main_launch = "linear", "product"

    rows: int
    columns: int
    depth: int
    format: str = DENSE
    paired: bool = False  # gate_up
    up_format: str = ""
    residual: bool = False
    float32_out: bool = False

    def __post_init__(self) -> None:
        if self.paired and (self.residual or self.float32_out):
            raise InputError("a gate and up pair has no residual and no float32_out: leave those out")
        if self.up_format and not self.paired:
            raise InputError("up_format is for a gate and up pair: add paired=true")
        self._settle(format=format_named("format", self.format, self.depth))
        if self.paired:
            self._settle(up_format=format_named("up_format", self.up_format or self.format, self.depth))

    @property
    def formats(self) -> tuple[str, ...]:
        return (self.format, self.up_format) if self.paired else (self.format,)

    def questions(self, arch: Arch) -> Iterator[Question]:
        packed, segment = [name != DENSE for name in self.formats], packed_segment_depth(self.columns, self.depth)
        problem = tiles.Problem(
            rows=ceil_power_of_two(self.rows),
            columns=self.columns,
            depth=self.depth,
            element_bytes=self.element_bytes,
            out_bytes=4 if self.float32_out else self.element_bytes,
            paired=self.paired,
            residual=self.residual,
            vectorised=self.depth % 16 == 0,
            copyable=self.depth * self.element_bytes % 16 == 0,
            out_copyable=self.columns % 16 == 0,
            packed=any(packed),
            slabs=all(packed),
            cheap=all(map(is_cheap, self.formats)),
            wide=any(tiles.is_wide(weight_name(name)) for name in self.formats),
            short=self.formats == (DENSE,) and tiles.is_short(self.rows, arch),
            slack=any(packed) and tiles.is_slack(self.rows, arch),
            segment_depth=segment * packed[0],
            up_segment_depth=segment * (self.paired and packed[-1]),
        )
        plan = linear.PLANNER(problem, arch)
        if not isinstance(plan, tiles.Unpacking):
            yield Question("product", linear.PLANNER, problem)
            return
        yield Question("unpacking", linear.PLANNER, problem)
        for columns in dict.fromkeys((min(plan.columns, self.columns), (self.columns - 1) % plan.columns + 1)):
            plain = replace(problem, columns=columns, packed=False, slabs=False, cheap=False, wide=False)
            plain = replace(plain, slack=problem.slack and problem.segment_depth > 0)
            yield Question("product", linear.PLANNER, plain)


@dataclass(frozen=True, kw_only=True)
class Moe(Call):
    op, main_launch = "moe", "grouping"

    tokens: int = count(most=moe.MOST_PAIRS // moe.MOST_SLOTS)
    experts: int = count(most=moe.MOST_EXPERTS)
    top_k: int = count(most=moe.MOST_SLOTS)
    hidden: int
    intermediate: int
    format: str = DENSE
    up_format: str = ""
    down_format: str = ""
    router_format: str = DENSE

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise InputError(f"top_k must be at most experts, {self.experts}, and is {self.top_k}")
        self._settle(
            format=format_named("format", self.format, self.hidden),
            up_format=format_named("up_format", self.up_format or self.format, self.hidden),
            down_format=format_named("down_format", self.down_format or self.format, self.intermediate),
            router_format=format_named("router_format", self.router_format, self.hidden),
        )

    def questions(self, arch: Arch) -> Iterator[Question]:
        router = Linear(
            dtype=self.dtype,
            rows=self.tokens,
            columns=self.experts,
            depth=self.hidden,
            format=self.router_format,
            float32_out=True,
        )
        yield from (question._replace(launch=f"router {question.launch}") for question in router.questions(arch))
        yield Question("routing", moe.ROWS, self.experts)
        problem = moe.Problem(ceil_power_of_two(self.tokens), self.top_k, self.experts)
        yield Question("grouping", moe.GROUPING, problem)
        grouping = moe.GROUPING(problem, arch)
        for launch, columns, depth, formats in (
            ("gate and up", self.intermediate, self.hidden, (self.format, self.up_format)),
            ("down", self.hidden, self.intermediate, (self.down_format,)),
        ):
            packed = any(name != DENSE for name in formats)
            one = tiles.Problem(
                rows=1,
                columns=columns,
                depth=depth,
                element_bytes=self.element_bytes,
                out_bytes=self.element_bytes,
                paired=len(formats) == 2,
                packed=packed,
                slabs=packed and formats == formats[:1] * 2 and not grouping.listed and columns % 16 == 0,
                cheap=self.element_bytes == 2 and all(moe.takes_few_registers(weight_name(name)) for name in formats),
                vectorised=depth % 16 == 0,
                copyable=not packed and self.experts * columns < 2**30 and depth * self.element_bytes % 16 == 0,
                out_copyable=columns % 16 == 0,
            )
            yield Question(launch, moe.PRODUCT, moe.product_problem(problem, grouping, one))
        yield Question("combining", moe.ROWS, self.hidden)


@dataclass(frozen=True, kw_only=True)
class Attention(Call):
    op = main_launch = "attention"

    batch: int = 1
    queries: int  # of each sequence
    keys: int = 0
    q_heads: int
    kv_heads: int = 0
    head_size: int = count(most=512)
    value_size: int = count(0, most=512)
    layout: str = choice("bshd", "bhsd", "ragged")
    page_size: int = 0  # paged_attention
    causal: bool | None = None  # as in the ops: only a paged call is by default
    window: int = 0
    padded: bool = False  # a dense batch with a length for each sequence
    soft_cap: bool = False
    bias: bool = False
    alibi_slopes: bool = False
    sinks: bool = False
    fp8: bool = False

    def __post_init__(self) -> None:
        paged = self.page_size > 0
        self._settle(
            keys=self.keys or self.queries,
            kv_heads=self.kv_heads or self.q_heads,
            value_size=self.value_size or self.head_size,
            causal=paged if self.causal is None else self.causal,
        )
        for wrong, message in (
            (self.q_heads % self.kv_heads, f"q_heads must be a multiple of kv_heads, {self.kv_heads}"),
            (self.fp8 and not paged, "only a paged cache can be fp8: add page_size="),
            (paged and self.layout == "bhsd", "paged queries are not head-major: use layout bshd or ragged"),
            ((self.padded or self.bias) and self.has_lengths, "padded and bias are for dense batches: leave them out"),
        ):
            if wrong:
                raise InputError(message)

    @property
    def has_lengths(self) -> bool:
        return self.page_size > 0 or self.layout == "ragged"

    def questions(self, arch: Arch) -> Iterator[Question]:
        paged, ragged = self.page_size > 0, self.layout == "ragged"
        traits = attention.Traits(
            numerics=attention_numerics(arch, self.element_bytes, self.value_size, self.head_size, paged),
            head_size=self.head_size,
            value_size=self.value_size,
            element_bytes=self.element_bytes,
            listed=self.has_lengths or self.padded,
            ragged_queries=ragged,
            ragged_keys=ragged and not paged,
            paged=paged,
            page_size=self.page_size,
            left=self.window > 0,
            right=bool(self.causal or self.window),
            extras=tuple(name for name in ("soft_cap", "bias", "alibi_slopes", "sinks", "fp8") if getattr(self, name)),
            aligned=self.head_size % 8 == self.value_size % 8 == 0,
        )
        keys = self.keys * self.batch if ragged else self.keys  # the host knows only what the tensors hold
        problem = attention.Problem(
            traits=traits,
            sequences=self.batch,
            kv_heads=self.kv_heads,
            group=self.q_heads // self.kv_heads,
            queries=self.queries,
            keys=ceil_div(self.keys, self.page_size) * self.page_size if paged else keys,
            head_major=self.layout == "bhsd" and self.queries > 1,
        )
        yield Question("attention", attention.planner, problem)
        if attention.planner(problem, arch).split:
            yield Question("merge", attention.merge_planner, traits.value_width)


CALLS: dict[str, type[Call]] = {
    kind.op: kind for kind in (Attention, DeltaNet, Embed, Gate, Linear, Moe, Norm, Rope, Sample)
}
