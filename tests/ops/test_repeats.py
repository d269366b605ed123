"""A call like an earlier one skips its checks and planning, and must launch exactly what the long way does."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass

import pytest
import torch
from processes import output_of

import truetile
from truetile import planning
from truetile.arch import lookup
from truetile.errors import InputError, UnsupportedError
from truetile.formats.packed import Packed
from truetile.formats.synthetic import random_weight
from truetile.ops.case import Draw, same_bits
from truetile.runtime import device as devices
from truetile.runtime.memory import is_lasting

launching = pytest.importorskip("truetile.runtime.launch")

BF16, CPU, SPEC = torch.bfloat16, torch.device("cpu"), truetile.Rope(64)


@pytest.fixture(autouse=True)
def forgotten():
    planning.derived.clear()
    yield
    planning.derived.clear()


def empty(*shape, dtype=BF16, offset=0):
    return torch.empty(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


def weight_of(name, rows=2048, depth=2048):
    return Packed(random_weight(name, 16, 256, BF16, CPU).format, (rows, depth), BF16, CPU)


def linear_calls():
    """Each differs from some other in one thing only."""
    for rows in (1, 3, 40, 300):
        yield (empty(rows, 2048), empty(2048, 2048)), {}
        yield (empty(rows, 2048), weight_of("MLX4_G64")), {}
    for weight in (empty(2048, 2048, offset=1), empty(2048, 2048).T, weight_of("Q4_0"), weight_of("IQ4_NL")):
        yield (empty(40, 2048), weight), {}
    for x in (empty(40, 2048, offset=1), empty(40, 2056)[:, :2048], empty(2, 20, 2048)):
        yield (x, empty(2048, 2048)), {}
    for options in ({"bias": empty(2048)}, {"residual": empty(40, 2048)}, {"activation": "silu"}):
        yield (empty(40, 2048), empty(2048, 2048)), options
    yield (empty(40, 2048), empty(2048, 2048)), {"out_dtype": torch.float32}


def rope_calls():
    for options in ({}, {"inplace": True}, {"table": empty(9, 64, dtype=torch.float32)}):
        fused = empty(5, 6, 64)
        yield (fused[:, :4], fused[:, 4:], empty(5, dtype=torch.int32), SPEC), options
    for spec in (SPEC, truetile.Rope(64, 500.0), truetile.Rope(64, scaling={"rope_type": "linear", "factor": 2})):
        yield (empty(5, 4, 64), None, empty(5, dtype=torch.int64), spec), {}


def moe_experts_calls():
    for tokens, activation in ((1, "silu"), (40, "silu"), (40, "gelu"), (300, "silu")):
        routed = empty(tokens, 256), empty(tokens, 2, dtype=torch.int64), empty(tokens, 2)
        for down in (empty(8, 256, 256), weight_of("Q4_0", 8 * 256, 256)):
            yield (*routed, *empty(8, 512, 256).chunk(2, 1), down), {"activation": activation}


def attention_calls():
    """As transformers makes them."""
    for options in (
        {},
        {"scaling": 0.5},
        {"softcap": 2.0},
        {"is_causal": False},
        {"sliding_window": 9},
        {"s_aux": empty(4)},
    ):
        yield (None, empty(1, 200, 4, 64).transpose(1, 2), empty(1, 2, 200, 64), empty(1, 2, 200, 64), None), options


def described(value, names):
    """An argument, with each tensor as its type and whose memory it is."""
    if isinstance(value, torch.Tensor):
        if is_lasting(value):
            return value.tolist()
        return names.setdefault(value.data_ptr(), (len(names), value.untyped_storage().nbytes())), value.dtype
    if isinstance(value, tuple | list):
        return [type(value).__name__, *(described(each, names) for each in value)]
    return [type(value), described(list(vars(value).values()), names)] if is_dataclass(type(value)) else value


@pytest.mark.parametrize("chip", ["sm_90", "gfx1151"])
@pytest.mark.parametrize("name", ["linear", "rope", "moe_experts", "attention"])
def test_a_repeat_launches_what_the_long_way_does(name, chip, monkeypatch):
    launched, planned, op, calls = [], [], getattr(truetile, name), globals()[f"{name}_calls"]
    if name == "attention":
        op = pytest.importorskip("truetile.integrations.transformers.attention").attend
    monkeypatch.setattr(
        launching, "start", lambda kernel, _, values, options: launched.append((kernel, values, options))
    )
    monkeypatch.setattr(devices, "_as_triton_sees", lambda arch: planned.append(arch) or arch)

    def launch_of(arguments, options):
        launched.clear()
        results = op(*arguments, **options)
        results = [each for each in (results if isinstance(results, tuple) else [results]) if each is not None]
        given = [getattr(each, "words", each) for each in (*results, *arguments, *options.values())]
        names = {each.data_ptr(): f"#{index}" for index, each in enumerate(given) if isinstance(each, torch.Tensor)}
        launches = [(kernel, described(list(values), names), settings) for kernel, values, settings in launched]
        return launches, [(each.shape, each.stride()) for each in results]

    with devices.cpu_as(lookup(chip)):
        with planning.choosing(lambda op, problem, plan, candidates: plan):
            long_way = [launch_of(*call) for call in calls()]
        assert not planning.derived and [launch_of(*call) for call in calls()] == long_way
        planned.clear()
        assert [launch_of(*call) for call in calls()] == long_way and not planned


@pytest.mark.skipif(torch.cuda.is_available() or not devices.c_compiler(), reason="builds a stand-in for the driver")
def test_a_repeat_hands_the_driver_the_same_bytes_without_looking_its_binary_up():
    assert output_of("-m", "driven_repeats").split() == ["1"] * 4


def test_repeats_compute_on_their_own_tensors_and_hold_none(device):
    draw, kept = Draw(device), []
    for copied in (False, False, True, True):  # the kernel cannot fold the last two's axes into rows
        x, weight = draw.normal(2, 2, 32, dtype=torch.float32), draw.normal(32, 32, dtype=torch.float32)
        x = x.transpose(0, 1) if copied else x
        for residual in (x, -x):  # the first call cannot tell x from the residual
            result = truetile.linear(x, weight, residual=residual)
            torch.testing.assert_close(result.cpu(), x.cpu() @ weight.cpu().T + residual.cpu())
            kept += map(weakref.ref, (x, weight, result))
    del x, weight, residual, result
    gc.collect(1)
    assert len(planning.derived) == 1 and not any(each() is not None for each in kept)
    planning.reread_tables()
    assert not planning.derived


def test_a_repeat_refuses_what_the_long_way_does(device):
    q, k, weight = torch.ones(3, 1, 1, 64, device=device)
    positions = torch.zeros(1, dtype=torch.int32, device=device)
    truetile.rope(q, k, positions, SPEC, inplace=True)
    with pytest.raises(InputError, match="share memory"):
        truetile.rope(q, q, positions, SPEC, inplace=True)
    weight = torch.nn.Parameter(weight[0])
    with torch.no_grad():
        truetile.linear(q, weight)
    with pytest.raises(UnsupportedError, match="gradient"):
        truetile.linear(q, weight)


def test_threads_get_the_bits_that_one_does(anywhere):
    draw, arch = Draw(anywhere), devices.cpu_arch.get()
    inputs = [draw.normal(2, 64, dtype=BF16) for _ in range(4)]
    positions, ready = draw.integers(99, 2), threading.Barrier(4)

    def work(x):
        with devices.cpu_as(arch):
            weights = [random_weight("Q8_0", 64, 64, BF16, anywhere, seed) for seed in range(1 if arch else 30)]
            ready.wait(60)
            total = sum(truetile.linear(x, weight) for weight in weights)
            return truetile.rope(total[:, None], None, positions, truetile.Rope(64, 77.0))[0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(work, inputs))
    finally:
        sys.setswitchinterval(interval)
    ready = threading.Barrier(1)
    assert all(same_bits(result, work(x)) for result, x in zip(together, inputs, strict=True))


@pytest.mark.gpu
def test_calls_follow_the_current_stream_and_their_tensors_device():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    draw = Draw(last)
    x, weight = draw.normal(1, 4096, dtype=BF16), random_weight("Q4_K", 4096, 4096, BF16, last)

    def call(x):
        q = truetile.linear(x, weight).view(1, 32, 128)
        q, _ = truetile.rope(q, None, torch.ones(1, dtype=torch.int32, device=last), SPEC)
        return truetile.attention(q[None], q[None], q[None])

    expected = call(x)
    torch.cuda.synchronize(last)

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream(last)):
            late = torch.zeros_like(x)
            torch.cuda._sleep(50_000_000)  # a launch on any other stream would read the zeros
            late.copy_(x)
            with torch.cuda.device(0):
                results = [call(late) for _ in range(20)]
            return all(same_bits(result, expected) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(on_a_stream, range(4)))
