"""Runs the AMD assembly that Triton emits, on the CPU. docs/emulator.md says what that can and cannot show."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from truetile.arch import Arch
from truetile.emulator.dispatch import dispatch
from truetile.emulator.target import EmulationError, target_of

__all__ = ["EmulationError", "emulating"]


@contextmanager
def emulating(arch: Arch, *, in_step: bool = False) -> Iterator[None]:
    """Make ops on CPU tensors plan for `arch`, compile for it, and execute the compiled code on those tensors.

    A program's waves take turns from barrier to barrier, so that a missing barrier shows. With `in_step` they run
    together, which is faster and hides it.
    """
    from truetile.runtime.packets import sending_packets

    with sending_packets(arch, partial(dispatch, arch=arch, target=target_of(arch), in_step=in_step)):
        yield
