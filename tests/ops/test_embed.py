"""`embed`: ids outside the table, awkward memory, its planner and bad input."""

import random

import pytest
import torch

import truetile
from truetile.arch import CHIPS
from truetile.errors import InputError
from truetile.ops.case import Draw, same_bits
from truetile.ops.embed.plan import Problem, candidates, rule

BF16 = torch.bfloat16


def test_an_id_outside_the_table_gives_zeros(anywhere, poisoned):
    table = torch.full((6, 40), float("nan"), dtype=BF16, device=anywhere)[1:5, 3:35].fill_(1)
    token_ids = torch.tensor([3, -1, 4, 2**32 + 1, -(2**63), 2**63 - 1, 0], device=anywhere)
    assert truetile.embed(token_ids, table).sum(1).tolist() == [32, 0, 0, 0, 0, 0, 32]


def test_any_strides(anywhere):
    table, token_ids = Draw(anywhere).normal(50, 9, dtype=BF16).T, Draw(anywhere).integers(9, 12)[1::2]
    buffer = torch.full((7, 120), float("nan"), dtype=BF16, device=anywhere)
    out = buffer[1:, 3:103:2]
    assert truetile.embed(token_ids, table, out=out) is out
    assert same_bits(out.contiguous(), table[token_ids].contiguous())
    assert buffer.isfinite().sum() == out.numel()


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
def test_offsets_past_32_bits(strides, device):
    spread = torch.empty(2**31 + 3, dtype=BF16, device=device).as_strided((3, 3), strides)
    values, token_ids = Draw(device).normal(3, 3, dtype=BF16), torch.tensor([2, 0, 1], dtype=torch.int32, device=device)
    assert torch.equal(truetile.embed(token_ids, spread.copy_(values)), values[token_ids])
    assert torch.equal(truetile.embed(token_ids, values, out=spread), values[token_ids])


@pytest.mark.parametrize(("tokens", "vocabulary", "hidden"), [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
def test_empty_inputs(tokens, vocabulary, hidden, anywhere, poisoned):
    token_ids, table = torch.zeros(tokens, dtype=torch.int64), torch.ones(vocabulary, hidden)
    assert torch.equal(truetile.embed(token_ids.to(anywhere), table.to(anywhere)).cpu(), torch.zeros(tokens, hidden))


IDS, TABLE = torch.tensor([0, 1]), torch.ones(4, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": IDS.float()}, "token_ids must be int32 or int64"),
        ({"token_ids": IDS[None]}, "token_ids must have shape"),
        ({"table": TABLE[0]}, "table must have shape"),
        ({"table": TABLE.long()}, "table must be float16 or"),
        ({"table": TABLE.to("meta")}, "table is on meta"),
        ({"out": torch.ones(2, 7)}, r"out must have shape \(2, 8\)"),
        ({"out": TABLE[:2]}, "out lies within the memory of table"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InputError, match=message):
        truetile.embed(**{"token_ids": IDS, "table": TABLE} | change)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_rule_picks_a_candidate(chip):
    draw = random.Random(chip)
    for problem in (Problem(int(2 ** draw.uniform(-1, 16))) for _ in range(50)):
        picked = rule(problem, CHIPS[chip])
        assert picked in candidates(problem, CHIPS[chip])
        assert picked.why
