"""What the ops share for `torch.compile`.

An op's checks are traced as they stand. Then, in place of its launches, it calls a custom op from the `custom.py`
beside it, which calls the public function again when the graph runs. An eager call never meets the dispatcher.
"""

import torch

# A constant False that Dynamo reads as True. `is_compiling` would also be true while another thread compiles.
from torch.compiler import is_dynamo_compiling as is_tracing

__all__ = ["delivered", "is_tracing"]


def delivered(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """The result, in `out` if there is one."""
    return result if out is None else out.copy_(result)
