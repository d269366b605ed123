"""Sampling in two launches: one over the chunks of each row, and one that combines them.

A token's score is its logit plus noise, and the best score wins. Without top-k or top-p that is all there is to it.

With either, the winner is the best score among the logits at or above a cut that depends on the whole row. So each
chunk leaves enough to answer for any cut: its sorted logits, their running probability, and the few tokens that would
win it under some cut. The second launch then bisects for the cut, and never reads the whole row. Every comparison and
sum across tokens is of integers, so no layout can change a token.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from truetile.arch import Arch
from truetile.ops.sample import plan
from truetile.ops.sample.noise import noise_of, noise_of_run
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs

CHUNK = tl.constexpr(plan.CHUNK)
CHUNK_BITS = tl.constexpr(plan.CHUNK.bit_length() - 1)
FULL_MASS = tl.constexpr(2.0**plan.MASS_BITS)
HOTTEST = tl.constexpr(plan.HOTTEST)
BELOW_ALL = tl.constexpr(-0x7FFFFFFF)  # less than the key of -inf
LAST_TOKEN = tl.constexpr(0x7FFFFFFF)

ROWS_AT_ONCE = 64  # bounds the scratch, which is ten bytes a logit

_ROW_ARGUMENTS = ("temperatures", "top_ks", "top_ps", "seeds", "positions", "out")


class Logits(NamedTuple):
    base: tl.tensor
    row_stride: int
    stride: int
    vocabulary: int


class Summaries(NamedTuple):
    """CHUNK entries for each chunk of a row that has a cut."""

    keys: tl.tensor  # of the logits, descending
    mass: tl.tensor  # the running sum of their probabilities, where the chunk's greatest has FULL_MASS
    contenders: (
        tl.tensor
    )  # the offset of the winner, then of the winner among greater logits, and so on to the greatest


def sample(logits: torch.Tensor, settings: Sequence[torch.Tensor], out: torch.Tensor, arch: Arch, cuts: bool) -> None:
    """Launch both kernels. Without `cuts` no row may have one, and the code for them is left out."""
    (rows, vocabulary), device = logits.shape, logits.device
    problem = plan.Problem(vocabulary)
    chosen = plan.planner(problem, arch)
    row_plan = replace(chosen, warps=chosen.row_warps)
    slots = min(rows, ROWS_AT_ONCE) * problem.chunks
    bids = torch.empty(slots, dtype=torch.int64, device=device)
    summaries = None
    if cuts:
        dtypes = (torch.int32, torch.float32, torch.int16)
        summaries = Summaries(*(torch.empty(slots * plan.CHUNK, dtype=dtype, device=device) for dtype in dtypes))
    for start in range(0, rows, ROWS_AT_ONCE):
        part, tokens, *values = (tensor[start : start + ROWS_AT_ONCE] for tensor in (logits, out, *settings))
        shared = (Logits(part, part.stride(0), part.stride(1), vocabulary), *values, bids, summaries)
        launch(sample_chunks, len(part) * problem.chunks, device, arch, chosen, *shared)
        launch(sample_rows, len(part), device, arch, row_plan, *shared, tokens, out.stride(0), chosen.lanes)


@triton.jit(do_not_specialize_on_alignment=_ROW_ARGUMENTS)
def sample_chunks(
    logits: Logits,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    bids: tl.tensor,
    summaries: Summaries | None,
) -> None:
    """One program owns CHUNK tokens of one row. It writes their best bid, or their summaries if the row has a cut."""
    await_inputs()
    slot = tl.program_id(0)
    chunks = (logits.vocabulary + CHUNK - 1) // CHUNK
    row, first = slot // chunks, slot % chunks * CHUNK
    offsets = tl.arange(0, CHUNK)
    tokens = first + offsets
    temperature, top_k, top_p = _load_settings(temperatures, top_ks, top_ps, row, logits.vocabulary)
    seed, position = tl.load(seeds + row), tl.load(positions + row)
    values = _load_logits(logits, row, tokens, tokens < logits.vocabulary)
    scores = values
    if temperature > 0:
        scores = tl.fma(noise_of_run(seed, position, first, CHUNK), temperature, values)
    offers = _bid(scores, tokens)
    tl.store(bids + slot, tl.max(offers, 0))
    if summaries is not None:
        if (top_k > 0) | (top_p < 1):
            _summarise(summaries, slot * CHUNK, _key(values), offers, temperature)


@triton.jit
def _summarise(
    summaries: Summaries, start: tl.tensor, keys: tl.tensor, offers: tl.tensor, temperature: tl.tensor
) -> None:
    offsets = tl.arange(0, CHUNK)
    greatest = tl.max(keys, 0)
    ranked = tl.sort(keys, descending=True)
    mass = (_odds(ranked, greatest, temperature) * FULL_MASS).to(tl.int64)
    tl.store(summaries.keys + start + offsets, ranked)
    tl.store(summaries.mass + start + offsets, tl.cumsum(mass, 0).to(tl.float32))
    # These are records in a random order, so there are about ln(CHUNK) at most.
    passed = tl.full((), BELOW_ALL, tl.int32)
    while passed < greatest:
        offset = _bidder(tl.max(tl.where(keys > passed, offers, BELOW_ALL << 32), 0)) % CHUNK
        tl.store(summaries.contenders + start, offset.to(tl.int16))
        passed = tl.max(tl.where(offsets == offset, keys, BELOW_ALL), 0)
        start += 1


@triton.jit(do_not_specialize_on_alignment=_ROW_ARGUMENTS)
def sample_rows(
    logits: Logits,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    bids: tl.tensor,
    summaries: Summaries | None,
    out: tl.tensor,
    out_stride: int,
    LANES: tl.constexpr,
) -> None:
    """One program owns one row, with a chunk in each lane, and writes its token."""
    await_inputs()
    row = tl.program_id(0)
    chunks = (logits.vocabulary + CHUNK - 1) // CHUNK
    chunk = tl.minimum(tl.arange(0, LANES), chunks - 1)
    offers = tl.load(bids + row * chunks + chunk)
    if summaries is not None:
        temperature, top_k, top_p = _load_settings(temperatures, top_ks, top_ps, row, logits.vocabulary)
        if (top_k > 0) | (top_p < 1):
            starts = (row * chunks + chunk) * CHUNK
            cut, kept = _find_cut(summaries, starts, tl.arange(0, LANES) < chunks, temperature, top_k, top_p)
            tokens, values = _first_contenders(logits, row, chunk * CHUNK, summaries.contenders + starts, cut, kept > 0)
            noise = noise_of(tl.load(seeds + row), tl.load(positions + row), tokens)
            offers = _bid(tl.fma(noise, temperature, values), tokens)
    tl.store(out + row.to(tl.int64) * out_stride, _bidder(tl.max(offers, 0)))


@triton.jit
def _find_cut(
    summaries: Summaries, starts: tl.tensor, live: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor
) -> tuple:
    """The least key that top-k and then top-p keep, and how many tokens of each chunk reach it."""
    keys, mass = summaries.keys + starts, summaries.mass + starts
    tops = tl.load(keys)
    greatest = tl.max(tops, 0)
    cut, kept = tl.full((), BELOW_ALL, tl.int32), tl.where(live, CHUNK, 0)
    if top_k > 0:
        cut, kept = _raise_cut(keys, cut, kept, greatest, top_k, None, None)
    if top_p < 1:
        scales = _odds(tops, greatest, temperature)
        wanted = _mass_of(kept, mass, scales).to(tl.float64) * tl.maximum(top_p, 0.0).to(tl.float64)
        cut, kept = _raise_cut(keys, cut, kept, greatest, tl.maximum(tl.ceil(wanted).to(tl.int64), 1), mass, scales)
    return cut, kept


@triton.jit
def _raise_cut(
    keys: tl.tensor,
    cut: tl.tensor,
    kept: tl.tensor,
    greatest: tl.tensor,
    wanted: tl.tensor,
    mass: tl.tensor | None,
    scales: tl.tensor | None,
) -> tuple:
    """Bisect for the highest cut that keeps `wanted` tokens, or that much mass if `mass` is given."""
    too_high, too_few = greatest + 1, kept * 0
    while cut + 1 < too_high:
        middle = (cut & too_high) + ((cut ^ too_high) >> 1)  # the mean, without overflow
        counts = too_few
        for bit in tl.static_range(CHUNK_BITS, -1, -1):
            probe = counts + (1 << bit)
            counts = tl.where(tl.load(keys + probe - 1, probe <= kept, BELOW_ALL) >= middle, probe, counts)
        if mass is None:
            enough = tl.sum(counts, 0) >= wanted
        else:
            enough = _mass_of(counts, mass, scales) >= wanted
        cut, kept = tl.where(enough, middle, cut), tl.where(enough, counts, kept)
        too_high, too_few = tl.where(enough, too_high, middle), tl.where(enough, too_few, counts)
    return cut, kept


@triton.jit
def _mass_of(counts: tl.tensor, mass: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The fixed-point probability of the greatest `counts` logits of each chunk."""
    return tl.sum((tl.load(mass + counts - 1, counts > 0, 0.0) * scales).to(tl.int64), 0)


@triton.jit
def _first_contenders(
    logits: Logits, row: tl.tensor, firsts: tl.tensor, contenders: tl.tensor, cut: tl.tensor, searching: tl.tensor
) -> tuple:
    """Each chunk's winner under the cut, and its logit, which is -inf where the chunk keeps nothing."""
    tokens, values = firsts, tl.full(firsts.shape, float("-inf"), tl.float32)
    step = 0
    while tl.max(searching.to(tl.int32), 0) > 0:
        tokens = tl.where(searching, firsts + tl.load(contenders + step, searching, 0), tokens)
        values = tl.where(searching, _load_logits(logits, row, tokens, searching), values)
        searching &= _key(values) < cut
        step += 1
    return tokens, values


@triton.jit
def _load_settings(
    temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, row: tl.tensor, vocabulary: int
) -> tuple:
    """A row's temperature, top-k and top-p, with each cut off where it could not change the token."""
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    drawn = temperature > 0
    temperature = tl.where(drawn, tl.minimum(temperature, HOTTEST), 0.0)
    return temperature, tl.where(drawn & (top_k < vocabulary), top_k, 0), tl.where(drawn & (top_p < 1), top_p, 1.0)


@triton.jit
def _load_logits(logits: Logits, row: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = logits.base + row.to(tl.int64) * logits.row_stride + tokens.to(tl.int64) * logits.stride
    values = tl.load(pointers, mask, float("-inf")).to(tl.float32)
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. Both zeros get the same one."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    magnitudes = tl.abs(keys).to(tl.float32, bitcast=True)
    return tl.where(keys < 0, -magnitudes, magnitudes)


@triton.jit
def _odds(keys: tl.tensor, greatest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Each logit's probability over that of the greatest, which may be infinite."""
    return tl.where(keys == greatest, 1.0, tl.exp((_value(keys) - _value(greatest)) / temperature))


@triton.jit
def _bid(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Integers whose maximum has the best score and, of equal scores, the lowest token."""
    return (_key(scores).to(tl.int64) << 32) | (tokens ^ LAST_TOKEN).to(tl.int64)


@triton.jit
def _bidder(bid: tl.tensor) -> tl.tensor:
    return bid.to(tl.int32) ^ LAST_TOKEN
