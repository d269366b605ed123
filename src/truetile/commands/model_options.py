"""The options of every command that loads a model."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from truetile.tools import console

if TYPE_CHECKING:
    from truetile.engine.api import Engine

MODEL_HELP = "A folder, a .gguf file, owner/name or owner/name:Q4_K_M on the hub, or random:SHAPE[:TYPE]."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]


def _option(meaning: str, *names: str, default: str | bool = True, **more: Any) -> Any:
    return Option(*names, help=meaning, show_default=default, rich_help_panel="Model", **more)


@dataclass(frozen=True)
class ModelOptions:
    """Each field is a flag, and the option of `truetile.load` that has its name. None leaves that one's default."""

    dtype: Annotated[str | None, _option("float32, float16 or bfloat16.", default="chosen for the device")] = None
    device: Annotated[str | None, _option("cpu, cuda or cuda:N. AMD GPUs are cuda too.", default="a GPU if any")] = None
    cache_tokens: Annotated[int | None, _option("The cache's size.", default="from free memory")] = None
    max_batch: Annotated[int | None, _option("The most prompts in a step.", default="64")] = None
    chunk_tokens: Annotated[int | None, _option("The most tokens in a step.", default="2048")] = None
    prefix_cache: Annotated[bool | None, _option("Reuse the pages of earlier prompts.", default="on")] = None
    draft: Annotated[
        str | None, _option("Where drafts come from: lookup, head or a small MODEL.", metavar="SOURCE", default="none")
    ] = None
    draft_tokens: Annotated[int | None, _option("The longest draft.", default="7")] = None
    state_slots: Annotated[
        int | None, _option("How many recurrent states a hybrid model keeps.", default="from free memory")
    ] = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def load(self, model: str, **defaults: Any) -> "Engine":
        """Load it, showing progress. `defaults` stand in for the flags that were not given."""
        from truetile.tools.named_models import load_named

        with console.showing_progress() as progress:
            return load_named(model, progress=progress, **defaults | self.given)


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `ModelOptions` in place of its parameter `options`."""
    shared, own = inspect.signature(ModelOptions).parameters, inspect.signature(command).parameters

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        options = ModelOptions(**{name: values.pop(name) for name in shared})
        command(options=options, **values)

    kept = [parameter for name, parameter in own.items() if name != "options"]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*kept, *shared.values())]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
