"""Finds a kernel's main loops in its machine code, AMDGCN or SASS, and counts the spills that they pay for."""

import re
from collections.abc import Iterator, Set

import networkx as nx

_LABEL = re.compile(r"\.L(?:BB|_x_)[\d_]+")
_JUMPS = re.compile(r"s_\w+ |(?:@\S+ )?(?:BRA|BRX|CALL)\b")  # a far jump on AMD names its label in a scalar add
_LEAVES = re.compile(r"s_(?:branch|endpgm|set_?pc|add_pc)|BRA `|BRX|EXIT|RET")  # the next line is not reached
_SPILL = re.compile(r"scratch_(?:load|store)|buffer_.*-byte (?:Folded )?(?:Spill|Reload)|(?:@\S+ )?(?:LDL|STL)\b")
# What a main loop does. The first of these that any loop holds decides.
_WORK = (r"v_mfma|v_wmma|\b(?:HMMA|HGMMA|UTCHMMA)", r"v_(?:\w+_)?(?:fma|dot2)|\b[FH]FMA", r"")


def spills_in_main_loop(code: str) -> int:
    """The most loads and stores of spilled registers that any main loop makes in every one of its steps.

    A main loop is an innermost one with a matrix instruction, or in a kernel that has none, with an FMA. A spill on a
    branch that a step can pass by, such as the merge at the end of a segment, is not counted.
    """
    lines = [" ".join(re.sub(r"/\*.*?\*/", "", line).split()) for line in code.splitlines()]
    flow = _flow(lines)
    for pattern in _WORK:
        work = {number for number, line in enumerate(lines) if re.search(pattern, line)}
        if loops := list(_innermost(flow, work)):
            break
    spills = [int(bool(_SPILL.match(line))) for line in lines]

    def fewest(loop: set[int]) -> int:
        start = min(loop & work)
        costs = nx.single_source_dijkstra_path_length(flow.subgraph(loop), start, weight=lambda _, to, __: spills[to])
        return spills[start] + min(costs[last] for last in flow.pred[start] if last in loop)

    return max(map(fewest, loops), default=0)


def _flow(lines: list[str]) -> nx.DiGraph:
    """Which line can follow which."""
    labels = {line.partition(":")[0]: number for number, line in enumerate(lines) if _LABEL.match(line)}
    flow = nx.DiGraph()
    for number, line in enumerate(lines[:-1]):
        if _JUMPS.match(line):
            flow.add_edges_from((number, labels[label]) for label in _LABEL.findall(line))
        if not _LEAVES.match(line):
            flow.add_edge(number, number + 1)
    return flow


def _innermost(flow: nx.DiGraph, work: Set[int]) -> Iterator[set[int]]:
    """The loops that hold some of the work, and no smaller loop that does."""
    for loop in nx.strongly_connected_components(flow):
        if len(loop) > 1 and loop & work:
            entries = [line for line in loop if not loop.issuperset(flow.pred[line])] or [min(loop)]
            body = flow.subgraph(loop).copy()
            body.remove_edges_from(list(body.in_edges(entries)))
            yield from list(_innermost(body, work)) or [loop]
