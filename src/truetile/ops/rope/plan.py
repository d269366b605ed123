"""How RoPE is launched: which tokens and heads one program owns.

A tile is one head of a few adjacent tokens. A lane keeps the same pairs of the same token in every tile that its
program visits, so it works out each cosine and sine once.
"""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from truetile import planning
from truetile.arch import Arch
from truetile.planning import Evidence, Planner, ceil_div, ceil_power_of_two


class Grid(StrEnum):
    TOKENS = "tokens"  # a program takes its tokens across all heads
    HEADS = "heads"  # a program takes one step of heads


@dataclass(frozen=True)
class Problem:
    tokens: int
    q_heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    element_bytes: int = 2
    writes_cache: bool = False  # V is copied too


@dataclass(frozen=True, kw_only=True)
class Plan(planning.Plan):
    grid: Grid
    tokens: int  # of one program
    heads: int  # of one step, all of which are loaded before any is stored
    fenced: bool = False  # a barrier follows the loads, which ptxas would otherwise delay to save registers
    stream_hint: str = ""  # the chip's hint that Q and K will not be read again, if it is given


class Tile(NamedTuple):
    """A plan in terms that hold for any head size and element type."""

    grid: Grid
    lane_bytes: int  # of each half of a head
    heads: int
    warps: int
    fenced: bool = True
    streaming: bool = False


# NVIDIA's rule: the first row whose bound holds. A bound counts tokens of 40 heads of 128, and scales with the model.
# Each bound is at least twice the last, so that warming up at powers of two meets every row.
_TOKEN_ELEMENTS = 40 * 128
_NVIDIA_RULE = (
    (32, Tile(Grid.HEADS, 4, 1, 4, fenced=False), "few tokens wait on latency, so each lane gets the least work"),
    (256, Tile(Grid.HEADS, 8, 4, 4), "narrow lanes fill the chip in one wave"),
    (math.inf, Tile(Grid.HEADS, 16, 4, 2), "short programs stream memory in order and leave no tail"),
)
_NVIDIA_EVIDENCE: dict[str, Evidence] = {"sm_90": Evidence.MEASURED}  # by chip, where the rule is more than a default

_NVIDIA_TILES = (
    *(Tile(Grid.HEADS, 4, 1, warps) for warps in (1, 4)),
    *(Tile(Grid.HEADS, 8, heads, 4) for heads in (1, 2, 4, 8)),
    *(Tile(Grid.HEADS, 16, heads, 4) for heads in (1, 2, 4, 8)),
    *(Tile(Grid.HEADS, 16, heads, warps) for heads, warps in ((2, 8), (4, 2), (8, 1))),
    *(Tile(Grid.HEADS, 16, heads, 4, streaming=True) for heads in (2, 4)),
    *(Tile(Grid.HEADS, lane_bytes, heads, 4, fenced=False) for lane_bytes, heads in ((4, 1), (16, 4))),
    Tile(Grid.TOKENS, 4, 8, 4),
    Tile(Grid.TOKENS, 16, 4, 2),
    Tile(Grid.TOKENS, 16, 8, 1),
)

# FlashInfer's block on ROCm is 128 threads of 8 elements: 8 tokens at head size 128.
_AMD_BLOCK_ELEMENTS = 1024
_AMD_TOKEN_STEP = 4

_MOST_BYTES_IN_A_LANE = 256  # of loads in flight: more would spill registers


def _fitted(problem: Problem, arch: Arch, grid: Grid, tokens: int, heads: int, warps: int) -> Plan:
    """A plan with no idle warp, and no more heads in a step than exist or than the registers hold."""
    warps = max(min(warps, tokens * ceil_power_of_two(problem.rotary_size // 2) // arch.wave), 1)
    lane_bytes = ceil_div(tokens * ceil_power_of_two(problem.head_size) * problem.element_bytes, warps * arch.wave)
    heads = min(heads, max(problem.q_heads, problem.kv_heads), _MOST_BYTES_IN_A_LANE // lane_bytes)
    return Plan(grid=grid, tokens=tokens, heads=max(heads, 1), warps=warps)


def _from_tile(problem: Problem, arch: Arch, tile: Tile) -> Plan:
    half_head_bytes = ceil_power_of_two(problem.head_size) // 2 * problem.element_bytes
    warp_bytes = tile.lane_bytes * arch.wave
    tokens = max(tile.warps * warp_bytes // half_head_bytes, 1)
    # Where only part of a head turns, fewer warps keep each lane's loads wide.
    rotary_bytes = tokens * ceil_power_of_two(problem.rotary_size // 2) * problem.element_bytes
    plan = _fitted(problem, arch, tile.grid, tokens, tile.heads, min(rotary_bytes // warp_bytes, 8))
    return replace(plan, fenced=tile.fenced, stream_hint=arch.stream_hint if tile.streaming else "")


def _amd_plan(problem: Problem, arch: Arch, grid: Grid, heads: int) -> Plan:
    tokens = max(_AMD_BLOCK_ELEMENTS // ceil_power_of_two(problem.head_size), 1)
    rotary_bytes = tokens * ceil_power_of_two(problem.rotary_size // 2) * problem.element_bytes
    return _fitted(problem, arch, grid, tokens, heads, min(rotary_bytes // (16 * arch.wave), 8))


def candidates(problem: Problem, arch: Arch) -> list[Plan]:
    if arch.is_amd:
        plans = [_amd_plan(problem, arch, grid, heads) for grid in Grid for heads in (1, _AMD_TOKEN_STEP)]
        plans.append(_from_tile(problem, arch, Tile(Grid.HEADS, 4, 1, 1, fenced=False)))
    else:
        plans = [_from_tile(problem, arch, tile) for tile in (*_NVIDIA_TILES, *(row[1] for row in _NVIDIA_RULE))]
    return list(dict.fromkeys(plans))


def rule(problem: Problem, arch: Arch) -> Plan:
    if arch.is_amd:
        plan = _amd_plan(problem, arch, Grid.TOKENS, _AMD_TOKEN_STEP)
        why = "token blocks fill the chip twice over, and stream memory"
        if ceil_div(problem.tokens, plan.tokens) < 2 * arch.compute_units:
            plan = _amd_plan(problem, arch, Grid.HEADS, 1)
            why = "token blocks would not fill the chip twice over, so each head gets its own"
        return replace(plan, why=why, evidence=Evidence.BORROWED)
    heads = problem.q_heads + problem.kv_heads * (2 if problem.writes_cache else 1)
    size = problem.tokens * heads * problem.head_size / _TOKEN_ELEMENTS
    tile, why = next((tile, why) for bound, tile, why in _NVIDIA_RULE if size <= bound)
    evidence = _NVIDIA_EVIDENCE.get(arch.name, Evidence.DEFAULT)
    return replace(_from_tile(problem, arch, tile), why=why, evidence=evidence)


def _rounded(problem: Problem) -> list[Problem]:
    above = ceil_power_of_two(problem.tokens)
    return [replace(problem, tokens=tokens) for tokens in (above, max(above // 2, 1))]


planner = Planner("rope", candidates, rule, _rounded)
