"""How a mixture of experts is launched: how (token, slot) pairs are grouped into tiles, and then each kernel."""

from dataclasses import asdict, dataclass, replace

from truetile.arch import Arch
from truetile.ops.linear import tiles as matmul
from truetile.ops.linear.packed_table import THREE_A_UNIT
from truetile.ops.linear.plan import FEW_ROWS, has_table, pick_tile, tiles_for
from truetile.planning import Evidence, Plan, Planner, ceil_div, ceil_power_of_two

MOST_EXPERTS, MOST_SLOTS, MOST_PAIRS = 1024, 32, 2**30
ROW_TILES = (16, 32, 64, 128)

_MOST_UNLISTED = 256  # beyond this many pairs, reading an expert's weights for each is never worth trying
_LONGEST_ROW = 1024
_LONE_STAGES = 7
_MOST_PACKED_ROWS = 64  # of a tile on Hopper: a taller one leaves too few programs to hide each other's decoding

# (row tile, column tile, depth step, warps, stages) for few rows, and then for many. The matmul's own table for plain
# weights has nothing to pick among by width. With one weight, two programs fit a compute unit and hide their epilogues.
_HOPPER_DENSE = (
    ((16, 16, 256, 1, 4), (16, 32, 256, 2, 4), (16, 64, 128, 4, 4)),
    ((128, 64, 64, 4, 3), (128, 128, 64, 8, 3)),
)


@dataclass(frozen=True)
class Problem:
    tokens: int  # rounded up to a power of two, so that a few dry runs meet every plan
    slots: int
    experts: int

    @property
    def pairs(self) -> int:
        return self.tokens * self.slots


@dataclass(frozen=True, kw_only=True)
class Grouping(Plan):
    """How many pairs share a tile. At one, each pair is its own tile, and no list is built."""

    row_tile: int
    chunk: int = 0  # how many pairs the listing kernel reads at a time

    @property
    def listed(self) -> bool:
        return self.row_tile > 1

    def tiles(self, pairs: int, experts: int) -> int:
        """A bound for any routing: every tile holds a pair, and each expert has at most one that is not full."""
        return min(pairs, pairs // self.row_tile + experts)


def groupings(problem: Problem, arch: Arch) -> list[Grouping]:
    warps, chunk = (4, 512) if problem.pairs <= 1024 else (8, 4096)
    listed = [Grouping(warps=warps, row_tile=rows, chunk=chunk) for rows in ROW_TILES]
    return [Grouping(warps=1, row_tile=1), *listed] if problem.pairs <= _MOST_UNLISTED else listed


def pick_grouping(problem: Problem, arch: Arch) -> Grouping:
    plans = groupings(problem, arch)
    if problem.tokens == 1 or 8 * problem.pairs <= problem.experts:
        return replace(plans[0], why="so few tokens seldom share an expert, so no launch is spent on a list")
    wanted = min(ceil_div(2 * problem.pairs, problem.experts), problem.tokens)
    plan = next((plan for plan in plans if plan.listed and plan.row_tile >= wanted), plans[-1])
    why = "a row tile holds twice the mean tokens of an expert, not the worst case"
    return replace(plan, why=why, evidence=Evidence.BORROWED)


def product_problem(problem: Problem, grouping: Grouping, one: matmul.Problem) -> matmul.Problem:
    """The tiles that even routing would give, side by side, as one product. `one` is a single expert's."""
    tiles = max(min(problem.pairs, problem.experts), problem.pairs // grouping.row_tile)
    return replace(one, rows=grouping.row_tile, columns=tiles * one.columns)


@dataclass(frozen=True, kw_only=True)
class Shrinking(matmul.MatmulPlan):
    """A tile that is at most half full, as an expert's last often is, multiplies only that half."""

    heights: int = 2  # each is half the one before
    registers: int | None = None  # the most for a thread, if that lets one more program share a compute unit


@dataclass(frozen=True, kw_only=True)
class Stacked(matmul.MatmulPlan):
    """For a pair of weights in slabs of one format: a band of the gate and that of the up half have a warp each."""

    halves: int = 2  # as a field, it tells this plan from a plain one in a tuning table


def takes_few_registers(format: str) -> bool:
    """What `cheap` means for experts: one plane of codes, decoded in 16-bit pairs."""
    return format.startswith(("MLX2", "MLX4"))


def products(problem: matmul.Problem, arch: Arch) -> list[matmul.MatmulPlan]:
    plans = _tiles(problem, arch)
    return list(
        dict.fromkeys([*plans, *(_shrinking(plan, problem, arch) for plan in plans), pick_product(problem, arch)])
    )


def _shrinking(plan: matmul.MatmulPlan, problem: matmul.Problem, arch: Arch) -> matmul.MatmulPlan:
    if not has_table(problem, arch) or plan.row_tile <= FEW_ROWS:
        return plan
    return Shrinking(**asdict(plan), registers=THREE_A_UNIT if problem.cheap and problem.paired else None)


def _tiles(problem: matmul.Problem, arch: Arch) -> list[matmul.MatmulPlan]:
    """Narrowest first. None prefetches, since the experts are not known in time."""
    if not has_table(problem, arch):
        return tiles_for(problem, arch)
    if problem.packed:
        shorter = replace(problem, rows=min(problem.rows, _MOST_PACKED_ROWS))
        return [replace(plan, prefetch_mib=0) for plan in tiles_for(shorter, arch)]
    plans = (
        matmul.MatmulPlan(
            row_tile=rows,
            column_tile=columns,
            depth_tile=depth,
            warps=warps,
            stages=stages + problem.paired,
            copy_engine=columns >= 64,
        )
        for rows, columns, depth, warps, stages in _HOPPER_DENSE[problem.rows > FEW_ROWS]
    )
    return list(dict.fromkeys(matmul.fit(plan, problem, arch) for plan in plans))


def pick_product(problem: matmul.Problem, arch: Arch) -> matmul.MatmulPlan:
    plans = _tiles(problem, arch)
    if problem.packed and has_table(problem, arch):
        if problem.rows == 1 and problem.slabs:
            why = "a lone warp decodes slowly, so the gate and the up half get one each"
            return replace(Stacked(**asdict(plans[0])), warps=2, why=why, evidence=Evidence.MEASURED)
        if problem.rows == 1 and not problem.paired:
            why = "a short depth is asked for at once, by programs of one warp"
            return replace(plans[0], stages=_LONE_STAGES, why=why, evidence=Evidence.MEASURED)
        if not problem.cheap:  # a wider tile's registers would leave its program alone on a compute unit
            plans = [plan for plan in plans if plan.column_tile <= 64]
    return _shrinking(pick_tile(plans, problem, arch), problem, arch)


@dataclass(frozen=True, kw_only=True)
class RowPlan(Plan):
    """A tile of the router's logits or of the output. It ignores the token count, so each needs one binary."""

    rows: int
    columns: int


def row_plans(width: int, arch: Arch) -> list[RowPlan]:
    columns = min(ceil_power_of_two(width), _LONGEST_ROW)
    return [RowPlan(warps=warps, rows=max(4 * warps * arch.wave // columns, 1), columns=columns) for warps in (4, 1)]


def pick_rows(width: int, arch: Arch) -> RowPlan:
    return replace(row_plans(width, arch)[0], why="four elements a lane spread even one token over several warps")


GROUPING = Planner("moe", groupings, pick_grouping)
PRODUCT = Planner("moe_product", products, pick_product)
ROWS = Planner("moe_rows", row_plans, pick_rows)
