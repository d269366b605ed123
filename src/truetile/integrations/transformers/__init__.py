"""truetile's attention and experts inside transformers. docs/transformers.md has what they take and refuse."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from truetile.errors import UnsupportedError

__all__ = ["register"]

NAME = "truetile"
_OLDEST = (5, 17)


@cache
def register() -> None:
    """Let models take `attn_implementation="truetile"` and `experts_implementation="truetile"`. No other changes."""
    try:
        import transformers
    except ModuleNotFoundError:
        raise UnsupportedError("transformers is not installed: pip install 'transformers>=5.17'") from None
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(f"transformers {transformers.__version__} is too old: pip install 'transformers>=5.17'")
    from transformers.integrations.moe import ExpertsInterface

    from truetile.integrations.transformers.attention import attend
    from truetile.integrations.transformers.experts import run_experts
    from truetile.integrations.transformers.masks import make_mask

    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, make_mask)  # without it, padding never reaches attention
    ExpertsInterface.register(NAME, run_experts)
    _refuse_where(transformers.PreTrainedModel, "attn", lambda model: not model._can_set_attn_implementation())
    _refuse_where(transformers.PreTrainedModel, "experts", _has_own_experts)


def _refuse_where(base: type, kind: str, bypasses: Callable[[Any], bool]) -> None:
    """transformers takes a registered name for any model, even one whose layers never look it up."""
    method = f"get_correct_{kind}_implementation"
    choose = getattr(base, method)

    @wraps(choose)
    def checked(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen == NAME and bypasses(model):
            raise UnsupportedError(
                f"{type(model).__name__} runs its own layers whatever {kind}_implementation says: leave that option out"
            )
        return chosen

    setattr(base, method, checked)


def _has_own_experts(model: Any) -> bool:
    """Whether the file of the model or of a base class defines experts, and none that transformers dispatches."""
    experts = [
        value
        for kind in type(model).__mro__
        for name, value in getattr(sys.modules.get(kind.__module__), "__dict__", {}).items()
        if "Experts" in name and hasattr(value, "forward")
    ]
    return bool(experts) and not any(hasattr(each, "_apply_gate") for each in experts)
