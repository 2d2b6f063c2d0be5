"""The line of the model's source that an operator came from."""

import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

_LIBRARIES = tuple(str(own) for own in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?! *File ")(.*))?')
_KEY = "blockwright_line"


def _innermost(frames: Sequence[Sequence[Any]]) -> str:
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return f"{own[-1][0]}:{own[-1][1]}: {(own[-1][-1] or '').strip()}" if own else "an unknown line"


class NotingLines(TorchFunctionMode):
    """The tracer's own stack traces leave out every function that is not called `forward`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        frames = [tuple(frame) for frame in traceback.extract_stack()]
        start = max((i for i, own in enumerate(frames) if own[0].endswith("capture.py")), default=0)
        with fx.traceback.annotate({_KEY: _innermost(frames[start:-1])}):
            return function(*args, **(kwargs or {}))


def line_of(node: fx.Node) -> str:
    noted = node.meta.get("custom", {}).get(_KEY)
    return str(noted or _innermost(_FRAME.findall(node.meta.get("stack_trace") or "")))
