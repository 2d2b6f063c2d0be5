"""From `--shape` flags to the named sizes of each call that a library must take."""

import re
from collections.abc import Sequence
from dataclasses import replace

from blockwright.program.definition import Definition
from blockwright.program.graph import Graph
from blockwright.program.sizes import names_in

Sizes = dict[str, int]


def _parse_shape(flag: str, definition: Definition) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = flag.rpartition("=")
    name = name or next(iter(definition.input_names), "")
    if name not in definition.inputs or not re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})*", sizes):
        raise ValueError(
            f"--shape takes an input's name and sizes, such as input_ids=1x128, got {flag!r}; "
            f"the program takes {definition.signature}"
        )
    return name, tuple(map(int, sizes.split("x")))


def _find_sizes(definition: Definition, shapes: dict[str, tuple[int, ...]]) -> Sizes:
    """The other inputs' shapes follow from these."""
    values = dict(zip(definition.input_names, definition.graph.inputs, strict=True))
    given = tuple(values[name] for name in shapes)
    known = {name for value in given for size in value.shape for name in names_in(size)}
    if unknown := definition.ranges.keys() - known:
        raise ValueError(
            f"no --shape gives the size {min(unknown)}; the program takes {definition.signature}"
        )
    if not given:
        return {}
    part = Definition(Graph(given, given[:1]), tuple(shapes), ("any",), definition.ranges)
    try:
        return replace(part, conditions=definition.conditions).sizes_for(list(shapes.values()))
    except ValueError as error:
        raise ValueError(f"--shape: {error}; the program takes {definition.signature}") from None


def read_shapes(flags: Sequence[str], definition: Definition) -> list[Sizes]:
    """Each further mention of an input is a further call. One that comes once holds for all."""
    by_input: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in (_parse_shape(flag, definition) for flag in flags):
        by_input.setdefault(name, []).append(shape)
    count = max(map(len, by_input.values()), default=1)
    if any(len(shapes) not in (1, count) for shapes in by_input.values()):
        raise ValueError("give each input one --shape, or as many as the others have")
    calls = [
        _find_sizes(definition, {name: row[n % len(row)] for name, row in by_input.items()})
        for n in range(count)
    ]
    return [sizes for number, sizes in enumerate(calls) if sizes not in calls[:number]]
