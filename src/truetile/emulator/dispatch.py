"""Starts a launch's waves as the hardware would."""

import re
from typing import TYPE_CHECKING

import numpy as np

from truetile.arch import Arch
from truetile.emulator import schedule
from truetile.emulator.instructions.transfers import SCRATCH_RESOURCE
from truetile.emulator.memory import POISON, Array, GlobalMemory, OwnedMemory
from truetile.emulator.program import Program, load
from truetile.emulator.syntax import TTMP, VECTOR
from truetile.emulator.target import EmulationError, Target
from truetile.emulator.waves import Memories, Waves

if TYPE_CHECKING:
    from truetile.runtime.packets import Packet

_GANG_LANES = 8192  # enough to hide the cost of a call into NumPy, and few enough to stay in cache
_OVERREAD = 16  # words: the compiler may widen a load of the last arguments
_GRID_SIZE = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+4\s+\.value_kind:\s+hidden_block_count_x")  # the driver adds it


def dispatch(packet: "Packet", arch: Arch, target: Target, in_step: bool) -> None:
    try:
        with np.errstate(all="ignore"):  # as on a GPU, infinities and NaN are ordinary values
            _run(packet, load(packet.assembly, target), arch, target, in_step)
    except EmulationError as error:
        raise EmulationError(f"{packet.name} on {target.name}: {error}") from None


def _run(packet: "Packet", program: Program, arch: Arch, target: Target, in_step: bool) -> None:
    settings = program.settings
    lds_bytes = packet.shared_bytes + settings["group_segment_fixed_size"]
    if lds_bytes > arch.shared_bytes:
        raise EmulationError(f"needs {lds_bytes} bytes of LDS, and the chip has {arch.shared_bytes}: shrink its tiles")
    if len(packet.arguments) > settings["kernarg_size"]:
        raise EmulationError(f"takes {settings['kernarg_size']} bytes of arguments, and got {len(packet.arguments)}")
    arguments = np.full(settings["kernarg_size"] // 4 + _OVERREAD, POISON, np.uint32)
    arguments.view(np.uint8)[: len(packet.arguments)] = np.frombuffer(packet.arguments, np.uint8)
    if found := _GRID_SIZE.search(packet.assembly):
        arguments[int(found[1]) // 4] = packet.programs
    storages = [tensor.untyped_storage() for tensor in packet.tensors]
    spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
    tensors = GlobalMemory([*spans, (arguments.ctypes.data, arguments.nbytes)])
    user = _user_registers(settings, arguments)

    turns = np.split(np.arange(packet.warps), 1 if in_step else packet.warps)
    batch, threads = max(_GANG_LANES // (len(turns[0]) * target.lanes), 1), packet.warps * target.lanes
    for first in range(0, packet.programs, batch):
        count = min(batch, packet.programs - first)
        scratch = OwnedMemory("scratch", count * threads, settings["private_segment_fixed_size"])
        memories = Memories(tensors, OwnedMemory("LDS", count, lds_bytes), scratch)
        gangs = []
        for turn in turns:
            programs, numbers = np.arange(count).repeat(len(turn))[:, None], np.tile(turn, count)[:, None]
            thread = numbers * target.lanes + np.arange(target.lanes)
            waves = Waves(programs, programs * threads + thread, memories)
            waves.set_vector(VECTOR, thread.astype(np.uint32))
            given = dict(enumerate(user)) | _system_registers(settings, target, first + programs, numbers)
            for index, value in given.items():
                waves.set_scalar(index, np.array(value, np.uint32, ndmin=2))
            gangs.append(waves)
        schedule.run(program, gangs, count)


def _user_registers(settings: dict[str, int], arguments: Array) -> list[int]:
    """The first scalar registers. What the emulator has nothing for is poisoned."""
    address = arguments.ctypes.data
    offered = {
        "private_segment_buffer": [0, 0, 0, SCRATCH_RESOURCE],
        "dispatch_ptr": [POISON] * 2,
        "queue_ptr": [POISON] * 2,
        "kernarg_segment_ptr": [address % 2**32, address >> 32],
        "dispatch_id": [POISON] * 2,
        "flat_scratch_init": [0, 0],
        "private_segment_size": [settings["private_segment_fixed_size"]],
    }
    words = [word for name, words in offered.items() if settings.get(f"user_sgpr_{name}") for word in words]
    preloaded = arguments[settings.get("user_sgpr_kernarg_preload_offset", 0) :]
    return words + preloaded[: settings.get("user_sgpr_kernarg_preload_length", 0)].tolist()


def _system_registers(settings: dict[str, int], target: Target, program: Array, wave: Array) -> dict[int, Array | int]:
    """Where a wave learns which it is. The grid has one axis."""
    if target.generation >= 12:
        return {TTMP + 6: 0, TTMP + 7: 0, TTMP + 8: wave << 25, TTMP + 9: program}
    axes: dict[str, Array | int] = {"x": program, "y": 0, "z": 0}
    ids = [value for axis, value in axes.items() if settings[f"system_sgpr_workgroup_id_{axis}"]]
    ids += [0] * settings.get("system_sgpr_private_segment_wavefront_offset", 0)
    return dict(enumerate(ids, settings["user_sgpr_count"]))
