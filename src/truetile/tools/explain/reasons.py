"""Why a candidate lost: what it would do differently from the winner, and what that costs."""

from dataclasses import replace
from typing import Any

from truetile.arch import Arch
from truetile.ops.attention import plan as attention
from truetile.ops.delta_net.plan import Recurrence
from truetile.ops.linear.tiles import MatmulPlan, Scheduled, Segmented, Streamed, StreamedApart, Unpacking
from truetile.ops.moe.plan import Grouping, Shrinking, Stacked
from truetile.ops.rope import plan as rope
from truetile.planning import Plan, ceil_div
from truetile.tools.explain.call import Question

_UNDECIDED = "the rule has no ground to prefer it, and `truetile tune` times it"
_KERNEL_FAULTS: dict[type, str] = {
    MatmulPlan: "waits for each product before it decodes more weights",
    Scheduled: "needs many rows and a full chip",
    Segmented: "needs more tiles than compute units",
    Streamed: "is for few rows",
    StreamedApart: "is for few rows",
}


def kernel_of(plan: Plan) -> str | None:
    """Which of the matmul's kernels a plan is for."""
    if not isinstance(plan, MatmulPlan | Unpacking):
        return None
    if isinstance(plan, Streamed):
        return "streamed"
    return type(plan).__name__.lower() if isinstance(plan, Scheduled | Segmented | Unpacking) else "portable"


def why_lost(question: Question, plan: Any, winner: Any, arch: Arch) -> str:
    ruled = question.planner.rule(question.problem, arch)
    if winner != ruled:
        return "the rule's choice, which tuning beat" if plan == ruled else "tuning kept another plan"
    judge = next((judge for kind, judge in _JUDGES if isinstance(plan, kind)), None)
    return (judge and judge(question.problem, plan, winner, arch)) or _UNDECIDED


def ruled_out(question: Question, arch: Arch) -> dict[str, str]:
    """The pipelines that are not even candidates, and why."""
    if question.planner is not attention.planner:
        return {}
    obstacles = ((pipeline, attention.obstacle(pipeline, question.problem, arch)) for pipeline in attention.Pipeline)
    return {str(pipeline): reason for pipeline, reason in obstacles if reason}


def _rope(problem: rope.Problem, plan: rope.Plan, winner: rope.Plan, arch: Arch) -> str | None:
    blocks = ceil_div(problem.tokens, plan.tokens)
    if plan.grid is winner.grid:
        return None
    if plan.grid is rope.Grid.HEADS:
        return f"{blocks:,} token blocks already fill the chip, and a program for each head would not stream memory"
    if blocks < 2 * arch.compute_units:
        return f"{blocks:,} token blocks do not fill {arch.compute_units} compute units twice over"
    return "programs that take every head are long, and leave a tail"


def _matmul(problem: Any, plan: Plan, winner: Plan, arch: Arch) -> str | None:
    if isinstance(plan, Unpacking):
        if isinstance(winner, Scheduled):
            return "the scheduled kernel decodes while it multiplies, and writes no decoded weights"
        return "too few rows would share the decoded weights to pay for writing them"
    assert isinstance(plan, MatmulPlan)
    if not isinstance(winner, MatmulPlan):
        return f"it decodes each weight {ceil_div(problem.most_rows, plan.row_tile):,} times, once for each row tile"
    programs, winners = plan.programs(problem), winner.programs(problem)
    launched = f"{programs:,} x {plan.warps} waves against {winners:,} x {winner.warps}"
    if isinstance(winner, Segmented) and not isinstance(plan, Segmented):
        return "the portable kernel keeps both totals in registers, and starts each tile afresh"
    if kernel_of(plan) != kernel_of(winner):
        return f"the {kernel_of(plan)} kernel {_KERNEL_FAULTS.get(type(plan), 'does not suit')}"
    if isinstance(winner, Stacked):
        return f"each warp would decode both the gate and the up half: {launched}"
    if isinstance(winner, Shrinking) and not isinstance(plan, Shrinking):
        return "a tile that is at most half full would still multiply all its rows"
    if type(plan) is not type(winner) and isinstance(plan, Streamed):
        return f"a pair's halves run apart only if that spreads the decoding better: {launched}"
    if plan.split != winner.split:
        cost = "a split writes partial sums" if plan.split else "folding the segments leaves less to run at once"
        return f"{cost}: {launched}"
    if isinstance(plan, Streamed) and isinstance(winner, Streamed) and plan.run != winner.run:
        return f"two segments to a program pay only where they save a round: {launched}"
    if isinstance(plan, Scheduled) and isinstance(winner, Scheduled) and replace(plan, relays=True) == winner:
        return f"its last round is partly empty: {plan.tiles(problem):,} tiles on {arch.compute_units} compute units"
    if isinstance(plan, Scheduled) and replace(plan, relays=False) == winner:
        return "a relay would save less than its code costs"
    size, winning_size = plan.row_tile * plan.column_tile, winner.row_tile * winner.column_tile
    if size > winning_size:
        return f"a larger tile spreads the loads over fewer programs: {launched}"
    return f"a smaller tile reads its operands more often: {launched}" if size < winning_size else None


def _grouping(problem: Any, plan: Grouping, winner: Grouping, arch: Arch) -> str:
    mean = f"an expert gets {problem.pairs / problem.experts:.3g} tokens on average"
    if not plan.listed:
        return f"each token would read its experts' weights for itself, and {mean}"
    if not winner.listed:
        return f"the list costs a launch, and {mean}"
    if plan.row_tile < winner.row_tile:
        return f"a busy expert would need several tiles, each of which reads its weights: {mean}"
    return f"most of its rows would be padding: {mean}"


def _recurrence(problem: Any, plan: Recurrence, winner: Recurrence, arch: Arch) -> str | None:
    if plan.normed < winner.normed:
        return "the norm would need a launch of its own"
    if winner.staged and not plan.staged:
        return "every token would wait for its own loads"
    if plan.warp_columns < winner.warp_columns:
        return "with fewer columns in a lane, each query and key is loaded more often"
    if plan.warp_columns > winner.warp_columns:
        return "with more columns in a lane, each token takes longer and a sequence fills less of the chip"
    return None


def _attention(
    problem: attention.Problem, plan: attention.AttentionPlan, winner: attention.AttentionPlan, arch: Arch
) -> str | None:
    if plan.pipeline is not winner.pipeline:
        return f"{winner.pipeline} comes before {plan.pipeline} in the chain, and is eligible"
    count, winners = attention.tile_count(problem, plan), attention.tile_count(problem, winner)
    tiles, more = f"{count:,} tiles against {winners:,}", count > winners
    faults = (
        (plan.rows > winner.rows, f"taller tiles need more registers, and fill the chip no better: {tiles}"),
        (more and plan.rows < winner.rows, f"shorter tiles read the keys more often: {tiles}"),
        (more and plan.pack < winner.pack, f"each query head reads its KV head's keys for itself: {tiles}"),
        (plan.split < winner.split, "a long sequence could not spread its segments over the chip"),
        (plan.page_aligned < winner.page_aligned, "it looks up a page for every key, and not once a tile"),
        (plan.chiplets < winner.chiplets, f"a head's keys would be pulled into {arch.chiplets} L2 caches"),
        (plan.chiplets > winner.chiplets, "the remap was measured only on gfx1250, so here `truetile tune` decides"),
        (winner.stream_hint and not plan.stream_hint, "keys that are read once would push others out of the cache"),
        (plan.stream_hint and not winner.stream_hint, "other query tiles read the same keys, which should stay cached"),
    )
    return next((reason for applies, reason in faults if applies), None)


_JUDGES: tuple[tuple[Any, Any], ...] = (
    (rope.Plan, _rope),
    (MatmulPlan | Unpacking, _matmul),
    (Grouping, _grouping),
    (Recurrence, _recurrence),
    (attention.AttentionPlan, _attention),
)
