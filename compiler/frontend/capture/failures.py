"""Says in a few lines why torch.export failed, and what usually helps."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from ....errors import CompileError
from ..fx.locations import user_line_of
from ..torch_compat import failing_quietly

_MOST_LINES, _LONGEST_LINE = 2, 200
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
        "Pass and return tensors, in tuples, lists, dicts or dataclasses. For a Hugging Face "
        "model, set use_cache=False."
    ),
    r"": (
        "Check that the model runs on these examples in PyTorch, and that it uses only torch "
        "operators on them."
    ),
}


@contextmanager
def explained(what: str, remedy: str | None = None) -> Iterator[None]:
    try:
        with failing_quietly():
            yield
    except CompileError:
        raise
    except Exception as error:
        kind, where = type(error).__name__, user_line_of(error)
        lines = [shortened(line) for line in str(error).splitlines() if line.strip()]
        cause = "".join(f"  {line}\n" for line in lines[:_MOST_LINES])
        usual = next(text for sign, text in _REMEDIES.items() if re.search(sign, kind + cause))
        raise CompileError(
            f"{what}{f', at {where}' if where else ''}. {kind}:\n{cause}"
            f"{remedy or usual}\nThe full error is chained to this one."
        ) from error


def shortened(line: str) -> str:
    """The line, truncated at a word boundary if it is long."""
    return textwrap.shorten(
        line, _LONGEST_LINE, placeholder=" ...", break_on_hyphens=False, break_long_words=False
    )
