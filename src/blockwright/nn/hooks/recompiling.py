"""Keeping torch.compile from compiling again for every new number of blocks."""

import sys

import torch

# torch.compile fixes the shapes of parameters and buffers unless they are listed by name.
_SIZED_BY_PATTERN = r".*\._(parameters\['values'\]|buffers\['block_cols'\])$"


def expect_new_patterns() -> None:
    """Have graphs compiled from now on treat every layer's block count as a variable."""
    if "torch._dynamo" not in sys.modules:  # nothing has been compiled yet
        return
    config = torch.compiler.config
    if _SIZED_BY_PATTERN not in config.dynamic_sources:
        config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, _SIZED_BY_PATTERN]))
