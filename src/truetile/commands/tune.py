"""`truetile tune`."""

import re
from typing import Annotated

from typer import Argument, Exit, Option

from truetile.commands.explain import Words, is_op
from truetile.errors import InputError
from truetile.tools import console


def tune(
    subject: Annotated[
        str | None, Argument(metavar="[OP|MODEL]", help="An op or a model.", show_default="every op")
    ] = None,
    words: Words = None,
    seconds: Annotated[float, Option(help="Start nothing new after this long.")] = 600,
    device: Annotated[str, Option(help="cuda or cuda:N. AMD GPUs are cuda too.")] = "cuda:0",
) -> None:
    """Time every candidate plan on this GPU, and keep the clear wins in a table that later runs prefer."""
    from truetile.tools.explain.call import parse
    from truetile.tools.explain.calls import CALLS
    from truetile.tools.explain.model import Loading, read_model

    if not seconds > 0:
        raise InputError(f"--seconds must be above 0, and is {seconds}")
    if (named := re.fullmatch(r"cuda(?::(\d{1,2}))?", device)) is None:
        raise InputError(f"--device must be 'cuda' or 'cuda:N' for an AMD or NVIDIA GPU, and is {device!r}")
    is_model = subject is not None and not is_op(subject)
    loading = parse(Loading, "a model", words or ()) if is_model else None
    call = parse(CALLS[subject], subject, words) if subject in CALLS and words else None

    import torch

    from truetile.runtime.device import INTERPRETING
    from truetile.tools.tune import run, workloads
    from truetile.tools.tune.made import Made

    if INTERPRETING:
        raise InputError("the interpreter's times say nothing of a GPU's: unset TRITON_INTERPRET")
    torch.set_num_threads(1)  # this process forks, which a pool of threads would not survive
    gpu = torch.device("cuda", int(named[1] or 0))
    arch = run.chip_on(gpu)
    if loading is not None:
        with console.showing_progress() as progress:
            chosen = workloads.of_model(read_model(str(subject), loading.dtype, progress), arch)
    else:
        chosen = [Made(call)] if call else workloads.of_ops([subject] if subject else workloads.OPS)
    if not run.tune(chosen, arch, gpu, seconds):
        raise Exit(1)
