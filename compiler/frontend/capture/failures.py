"""Says in a few lines why torch.export failed, and what usually helps."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.export import _trace

from ....errors import CompileError
from ..fx.locations import user_line_of
from ..state.carrying import SHARES_MEMORY

_MOST_LINES, _LONGEST_LINE = 2, 200
_LOGGERS_OF_FAILURES = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)
# The first whose pattern is in the error's type or text is the one given.
_REMEDIES = {
    r"guard on data-dependent|DataDependentOutput": (
        "Python cannot branch on a tensor's values here. Use torch.where or torch.cond, or state "
        "what always holds with torch._check."
    ),
    r"data-dependent|DynamicOutputShape|Unbacked": (
        "A size or a Python number here depends on a tensor's values. Pass it as a constant, or "
        "keep it a tensor."
    ),
    r"Constraints violated|specialized|user-specified": (
        "The model ties a dynamic axis to one size, for example by len() or a loop over it. "
        "Use .shape, or leave that axis out of dynamic_shapes."
    ),
    r"numpy|data pointer|tolist": "Export cannot follow NumPy or the like. Use torch operators.",
    r"Cache|not a known type|Unsupported input type|register_pytree": (
        "Pass and return tensors, in tuples, lists or dicts. For a Hugging Face model, set "
        "use_cache=False."
    ),
    r"": (
        "Check that the model runs on these examples in PyTorch, and that it uses only torch "
        "operators on them."
    ),
}


@contextmanager
def explained(what: str, remedy: str | None = None) -> Iterator[None]:
    try:
        with _without_dumps():
            yield
    except CompileError:
        raise
    except Exception as error:
        if "expected compiled_fn to be GraphModule" in str(error):  # all that PyTorch says of this
            raise CompileError(SHARES_MEMORY) from error
        kind, where = type(error).__name__, user_line_of(error)
        lines = [line.strip()[:_LONGEST_LINE] for line in str(error).splitlines() if line.strip()]
        cause = "".join(f"  {line}\n" for line in lines[:_MOST_LINES])
        usual = next(text for sign, text in _REMEDIES.items() if re.search(sign, kind + cause))
        raise CompileError(
            f"{what}{f', at {where}' if where else ''}. {kind}:\n{cause}"
            f"{remedy or usual}\nThe full error is chained to this one."
        ) from error


@contextmanager
def _without_dumps() -> Iterator[None]:
    """When it fails, PyTorch prints the graph so far and logs tracebacks. The error holds both."""

    def drop(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    with ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS_OF_FAILURES):
            logger.addFilter(drop)
            undo.callback(logger.removeFilter, drop)
        names: Any = vars(_trace)
        if "print" not in names:
            names["print"] = lambda *_, **__: None
            undo.callback(names.pop, "print")
        yield
