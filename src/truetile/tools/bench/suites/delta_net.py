"""Gated DeltaNet between its projections against flash-linear-attention, at the shape of Qwen3.6-35B-A3B."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch

import truetile
from truetile.ops.delta_net import call as delta
from truetile.ops.delta_net.cases import exact_outputs_of
from truetile.ops.delta_net.plan import Layer
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import CHECKED, Call, Check, Contender, Inputs, Outputs, spoil, spread

LAYER = Layer(key_heads=16, value_heads=32, key_size=128, value_size=128, width=4)
SEQUENCES, PREFILL_TOKENS = (1, 2, 4, 8, 16, 32, 64), 4096
_EPS = 1e-6


@dataclass(frozen=True)
class Step(Contest):
    """A decode updates a state for each token in place. A prefill is one sequence, from zeros."""

    tokens: int
    prefill: bool
    layer: Layer = LAYER

    @property
    def name(self) -> str:
        return f"prefill of {self.tokens} tokens" if self.prefill else f"decode of {self.tokens} sequences"

    @property
    def group(self) -> str:
        return "delta prefill" if self.prefill else "delta decode"

    @property
    def sequences(self) -> int:
        return 1 if self.prefill else self.tokens

    @property
    def flops(self) -> int:
        return work(self.layer, self.sequences, self.tokens)[0]

    @property
    def bytes(self) -> int:
        return work(self.layer, self.sequences, self.tokens)[1]

    def contenders(self, inputs: Inputs) -> list[Contender]:
        calls = made_calls(inputs, self.layer, self.sequences, self.tokens // self.sequences, self.sequences)
        if self.prefill:
            calls[0].read_slots.fill_(-1)
        first = calls[CHECKED]._replace(history=calls[CHECKED].history.clone(), state=calls[CHECKED].state.clone())
        tokens = spread(self.tokens, 16)

        def sample(outputs: Outputs) -> torch.Tensor:
            """A row spans every head, of a token's result or of one key row of the last sequence's state."""
            return torch.cat([outputs[0][tokens].double(), outputs[1][-1].transpose(0, 1).double()]).flatten(1)

        @cache
        def exact() -> torch.Tensor:
            return sample(exact_outputs_of(first)[::2])

        def ours(i: int) -> Outputs:
            return truetile.delta_net(*calls[i][:-2], eps=_EPS), calls[i].state

        def reset(outputs: Outputs) -> None:
            spoil(outputs)
            calls[CHECKED].history.copy_(first.history)
            calls[CHECKED].state.copy_(first.state)

        # FLA rounds to bf16 after the convolution, within its chunks and before the norm.
        check = partial(Check, exact, sample, tolerance=3e-2)
        found = [Contender(OURS, Role.OURS, lambda: ours, check(reset=reset))]
        peers = [_Peer(self, calls, first, joined, flipped) for joined in (True, False) for flipped in (False, True)]
        if not self.prefill:  # what a decode would cost at least, if the promise were kept in the chunked arithmetic
            peers.append(_Peer(self, calls, first, False, False, chunked=True))
        found += (Contender(peer.name, Role.PEER, peer.prepare, check(reset=peer.reset)) for peer in peers)
        return found


def work(layer: Layer, sequences: int, tokens: int) -> tuple[int, int]:
    """The recurrence's flops, and the bytes of the state and of 16-bit activations."""
    state, values = layer.value_heads * layer.key_size * layer.value_size, layer.value_heads * layer.value_size
    return 7 * tokens * state, 8 * sequences * state + 2 * tokens * (layer.channels + 2 * values)


def made_calls(inputs: Inputs, layer: Layer, sequences: int, queries: int, slots: int) -> list[delta.Call]:
    """One for each copy. The sequences read the first slots, and their last tokens write the last slots."""
    tokens, heads, wide = (
        sequences * queries,
        layer.value_heads,
        Inputs(inputs.device, inputs.copies, inputs.filled, torch.float32),
    )
    shapes = (layer.channels,), (heads, layer.value_size), (heads,), (heads,)
    projected = [inputs.normal(tokens, *shape) for shape in shapes]
    convolution = inputs.normal(layer.channels, layer.width, scale=0.5).float()
    decay = -torch.logspace(-2.5, -0.5, heads, device=inputs.device).repeat(inputs.copies, 1)
    weights = convolution, decay, wide.normal(heads), inputs.normal(layer.value_size).float()
    history = inputs.normal(slots, layer.width - 1, layer.channels)
    state = wide.normal(slots, heads, layer.key_size, layer.value_size, scale=0.1)
    writes = [slot for last in range(slots - sequences, slots) for slot in (*[-1] * (queries - 1), last)]
    starts = inputs.integers(range(0, tokens + 1, queries)) if queries > 1 else None
    rest = inputs.integers(range(sequences)), inputs.integers(writes), starts, _EPS, layer.tiled_heads
    return [
        delta.Call(qkv, gate, step, strength, delta.DeltaWeights(*own), held, kept, *rest)
        for qkv, gate, step, strength, held, kept, *own in zip(*projected, history, state, *weights, strict=True)
    ]


class _Peer:
    """FLA's convolution, rule and gated norm, with the gates and the unit vectors made within its kernels.

    Its rule takes contiguous heads. So it either convolves all channels at once and copies the parts, or convolves
    each part by itself. Its state has either axis first.
    """

    def __init__(
        self,
        step: Step,
        calls: list[delta.Call],
        first: delta.Call,
        joined: bool,
        values_first: bool,
        chunked: bool = False,
    ) -> None:
        self.step, self.calls, self.first, self.values_first = step, calls, first, values_first
        keys, channels = step.layer.key_heads * step.layer.key_size, step.layer.channels
        self.sizes = [keys, keys, channels - 2 * keys]
        self.parts = [channels] if joined else self.sizes
        form = f"{'one convolution' if joined else 'three convolutions'}{', values first' * values_first}"
        self.name, self.chunked = f"FLA, {'chunked' if chunked else form}", chunked or step.prefill
        self.tables: list[list[torch.Tensor]] = []

    def _fresh_tables(self) -> list[torch.Tensor]:
        """The state, and each part's last inputs, of which FLA keeps one more than it reads."""
        windows = torch.nn.functional.pad(self.first.history.mT, (1, 0)).split(self.parts, 1)
        state = self.first.state.mT if self.values_first else self.first.state
        return [table.clone(memory_format=torch.contiguous_format) for table in (state, *windows)]

    def reset(self, outputs: Outputs) -> None:
        spoil(outputs)
        for table, fresh in zip(self.tables[CHECKED], self._fresh_tables(), strict=True):
            table.copy_(fresh)

    def prepare(self) -> Call:
        from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
        from fla.modules.norm.fused_norm_gate import rms_norm_gated
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

        layer, prefill = self.step.layer, self.step.prefill
        self.tables = [self._fresh_tables() for _ in self.calls]
        taps = [call.weights.convolution.to(call.qkv.dtype).split(self.parts) for call in self.calls]
        logs = [(-call.weights.decay).log() for call in self.calls]
        batch = self.step.sequences, self.step.tokens // self.step.sequences

        def run(i: int) -> Outputs:
            call, (state, *windows) = self.calls[i], self.tables[i]
            parts = zip(call.qkv.split(self.parts, 1), windows, taps[i], strict=True)
            if prefill:
                mixed = [causal_conv1d(x[None], w, activation="silu", output_final_state=True)[0] for x, _, w in parts]
            else:
                mixed = [causal_conv1d_update(x, held, weight=w, activation="silu")[0] for x, held, w in parts]
            split = mixed[0].split(self.sizes, -1) if len(mixed) == 1 else mixed
            sizes = layer.key_size, layer.key_size, layer.value_size
            q, k, v = (part.contiguous().view(*batch, -1, size) for part, size in zip(split, sizes, strict=True))
            options = {
                **{"g": call.step.view(*batch, -1), "A_log": logs[i], "dt_bias": call.weights.step_bias},
                **{"beta": call.strength.view(*batch, -1), "use_beta_sigmoid_in_kernel": True},
                **{"scale": layer.key_size**-0.5, "use_qk_l2norm_in_kernel": True, "state_v_first": self.values_first},
            }
            if self.chunked:
                recalled, state = chunk_gated_delta_rule(
                    q,
                    k,
                    v,
                    initial_state=None if prefill else state,
                    use_gate_in_kernel=True,
                    output_final_state=True,
                    **options,
                )
            else:
                recalled, state = fused_recurrent_gated_delta_rule_fwd(
                    q, k, v, initial_state=state, inplace_final_state=True, **options
                )
            result = rms_norm_gated(recalled.flatten(0, 1), call.gate, call.weights.norm, None, eps=_EPS)
            return result, state.mT if self.values_first else state

        return run


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    *decodes, prefill = (ratio(rows.get(step.name)) for step in WORKLOADS)
    return [
        lowest("decode of 1 to 64 sequences against FLA", 1.0, decodes),
        lowest("prefill of 4,096 tokens against FLA", 0.7, [prefill]),
    ]


WORKLOADS = [*(Step(sequences, False) for sequences in SEQUENCES), Step(PREFILL_TOKENS, True)]
SUITE = Suite(WORKLOADS, verdicts)
