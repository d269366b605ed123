"""A call's two or three launches."""

import torch

from truetile.arch import Arch
from truetile.ops.delta_net.call import Call, DeltaWeights
from truetile.ops.delta_net.kernels import gate_and_norm, recur
from truetile.ops.delta_net.mixing import Gates, mix_tokens
from truetile.ops.delta_net.plan import RECURRENCE, TILING, Layer, problem_of
from truetile.ops.delta_net.records import FACTORS, Mixed, Norm, Rows
from truetile.ops.norm import plan as norm_plan
from truetile.planning import ceil_div
from truetile.runtime.launch import launch

_STAGED_PROGRAMS = 4  # for each compute unit, at most


def run(call: Call, arch: Arch, out: torch.Tensor | None) -> torch.Tensor:
    """The result, which is `out` if the kernels can write that."""
    tokens, sequences, slots, device = len(call.qkv), len(call.read_slots), len(call.state), call.qkv.device
    if out is None or not _has_whole_rows(out):
        out = call.gate.new_empty(call.gate.shape)
    if tokens == 0 or sequences == 0:
        return out.zero_()
    _, value_heads, key_size, value_size = call.state.shape
    weights = DeltaWeights(*(weight.contiguous() for weight in call.weights))
    layer = Layer(
        call.key_heads, value_heads, key_size, value_size, weights.convolution.shape[1], bool(call.tiled_heads)
    )
    starts = None if call.query_starts is None else call.query_starts.contiguous()
    indices = call.read_slots.contiguous(), call.write_slots.contiguous(), starts
    problem = problem_of(layer, sequences, starts is not None)
    tiling, plan = TILING(problem, arch), RECURRENCE(problem, arch)

    def scratch(*shape: int) -> torch.Tensor:
        return call.state.new_empty(tokens, *shape)

    pairs = scratch(layer.key_heads, 2, layer.key_width)
    mixed = Mixed(pairs, scratch(value_heads, value_size), scratch(value_heads, FACTORS.value))
    gates = Gates(*_rows(call.step), *_rows(call.strength), weights.decay, weights.step_bias)
    tiles = sequences + (0 if starts is None else tokens // tiling.tokens)
    inputs = _rows(call.qkv), _rows(call.history), weights.convolution, gates
    sizes = tokens, sequences, slots, layer, tiling
    launch(mix_tokens, tiles * (layer.key_heads + value_heads), device, arch, tiling, *inputs, mixed, *indices, *sizes)

    norm, table = Norm(weights.norm, float(call.eps), *_rows(call.gate), *_rows(out)), _rows(call.state)
    programs, rest = plan.programs(layer), (slots, layer, plan)
    if plan.normed:
        launch(recur, sequences * programs, device, arch, plan, table, mixed, None, norm, *indices, tokens, *rest)
        return out
    recalled = scratch(value_heads, value_size)
    if plan.staged:
        from truetile.ops.delta_net.staged import recur_staged

        abreast = min(sequences, max(_STAGED_PROGRAMS * arch.compute_units // programs, 1))
        # Left to itself, ptxas saves registers by loading each operand just before its use.
        options = {"WAVE": arch.wave} | ({} if arch.is_amd else {"maxnreg": 255})
        arguments = table, mixed, recalled, *indices, tokens, sequences, abreast, *rest
        launch(recur_staged, abreast * programs, device, arch, plan, *arguments, **options)
    else:
        launch(recur, sequences * programs, device, arch, plan, table, mixed, recalled, None, *indices, tokens, *rest)
    rows = norm_plan.planner(norm_plan.Problem(value_size), arch)
    programs = ceil_div(tokens, rows.rows) * value_heads
    launch(gate_and_norm, programs, device, arch, rows, recalled, norm, starts, tokens, sequences, layer, rows)
    return out


def _has_whole_rows(tensor: torch.Tensor) -> bool:
    return tensor[:1].is_contiguous()


def _rows(tensor: torch.Tensor) -> Rows:
    """An input whose rows are not contiguous is copied."""
    tensor = tensor if _has_whole_rows(tensor) else tensor.contiguous()
    return Rows(tensor, tensor.stride(0))
