"""The line of the model's source that an operator, or the tracer's error, came from."""

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import sympy
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

_LIBRARIES = (
    *(f"{package.__path__[0]}{os.sep}" for package in (torch, numpy, sympy)),
    f"{Path(__file__).parents[1]}{os.sep}",
    contextlib.__file__,
    "<eval_with_key>",  # the code that torch.fx generates
)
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


def line_of_error(error: BaseException) -> str | None:
    """None if it was raised outside the model's code."""
    frames = [tuple(frame) for frame in traceback.extract_tb(error.__traceback__)]
    is_outside = all(frame[0].startswith(_LIBRARIES) for frame in frames)
    return None if is_outside else _format_innermost(frames)


def line_of(node: fx.Node) -> str:
    noted = node.meta.get("custom", {}).get(_KEY)
    return str(noted or _format_innermost(_FRAME.findall(node.meta.get("stack_trace") or "")))
