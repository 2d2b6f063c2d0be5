"""A call of an operator that the user has registered."""

import json
from collections.abc import Mapping
from typing import Any

from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.graph import Value
from blockwright.program.operators import Custom


def apply_custom(g: GraphBuilder, name: str, arguments: Mapping[Any, Any]) -> tuple[Value, ...]:
    """The values among the arguments are its operands, in order. The rest are stored as JSON."""
    operands = [given for given in arguments.values() if isinstance(given, Value)]
    options = {key: given for key, given in arguments.items() if not isinstance(given, Value)}
    try:
        stored = json.dumps(options, sort_keys=True)
    except TypeError:
        raise UnsupportedError(
            "it takes more than tensors, fixed numbers, texts and lists"
        ) from None
    return g.add_all(Custom(name, stored), *operands)
