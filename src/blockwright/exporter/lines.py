"""The line of the model's source that an operator came from."""

import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

_LIBRARIES = tuple(map(str, (Path(torch.__file__).parent, Path(__file__).parents[1])))
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?! *File ")(.*))?')
_KEY = "blockwright_line"


def _format_innermost(frames: Sequence[Sequence[Any]]) -> str:
    """The last frame in the user's code, or failing that the last of all."""
    if not frames:
        return "an unknown line"
    in_model = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    path, number, *_, source = (in_model or frames)[-1]
    return f"{path}:{number}: {(source or '').strip()}"


class LineRecorder(TorchFunctionMode):
    """Notes each operator's line. The tracer's stack traces show only functions named `forward`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        frames = [tuple(frame) for frame in traceback.extract_stack()]
        start = max(
            (i for i, frame in enumerate(frames) if frame[0].endswith("capture.py")), default=0
        )
        with fx.traceback.annotate({_KEY: _format_innermost(frames[start:-1])}):
            return function(*args, **(kwargs or {}))


def line_of(node: fx.Node) -> str:
    noted = node.meta.get("custom", {}).get(_KEY)
    return str(noted or _format_innermost(_FRAME.findall(node.meta.get("stack_trace") or "")))
