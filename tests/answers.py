import json
import numbers

import pytest


def assert_same(ours, theirs):
    """Nested results, whose real numbers may differ in their last digits."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list):
        assert isinstance(ours, list)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (
            pytest.approx(theirs, abs=2e-4) if isinstance(theirs, numbers.Real) else theirs
        )


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]
