"""This CPU's instruction set is tested by `make test`, and the others by `make test-slow`."""

import pytest

from blockwright.jit import target


def slow_unless_native(value, isa):
    return pytest.param(value, marks=[pytest.mark.slow] * (isa != target.host().isa))
