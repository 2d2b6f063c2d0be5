"""The buffers that a program's entries keep between calls, for one sequence or one cache."""

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.core.errors import LayerError
from blockwright.program.definition import Definition
from blockwright.program.graph import Graph, Type, require
from blockwright.program.sizes import names_in
from blockwright.runtime import arguments
from blockwright.runtime.engine import Engine


def _make_zeros(wanted: Type) -> np.ndarray:
    """It takes memory only as it is written, and in small pages, which NumPy's own would not."""
    memory = mmap.mmap(-1, max(wanted.nbytes, 1), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, wanted.dtype, math.prod(wanted.dims)).reshape(wanted.dims)


def as_entry(definition: Definition, state: Mapping[str, str]) -> Definition:
    """`state` has the output that gives each buffer's new value, by the buffer's input."""
    inputs = dict(zip(definition.input_names, definition.graph.inputs, strict=True))
    outputs = dict(zip(definition.output_names, definition.graph.outputs, strict=True))
    for name, source in state.items():
        require(name in inputs, f"the program has no input {name!r}, but {', '.join(inputs)}")
        require(
            source in outputs, f"the program has no output {source!r}, but {', '.join(outputs)}"
        )
    inputs |= {name: inputs.pop(name) for name in state}
    results = {name: value for name, value in outputs.items() if name not in state.values()}
    require(not results.keys() & state.keys(), "another output has the name of a buffer")
    results |= {name: outputs[source] for name, source in state.items()}
    graph = Graph(tuple(inputs.values()), tuple(results.values()))
    limits = definition.ranges, definition.conditions
    return Definition(graph, tuple(inputs), tuple(results), *limits, state=tuple(state))


class State:
    """The buffers of a program's entries, for one sequence. `Program.new_state` makes one.

    A program serves any number of states at once, but each is for one thread at a time.

    Attributes:
        buffers: The arrays, by name. They begin as zeros, and between calls you may read them, or
            write into them, as in `buffers[name][:] = 0`.
    """

    def __init__(
        self,
        entries: Mapping[str, Definition],
        engine: Callable[[], Engine],
        sizes: Mapping[str, int],
    ) -> None:
        self._entries, self._engine = entries, engine
        types = {name: entry.inputs[name] for entry in entries.values() for name in entry.state}
        needed = {
            name for given in types.values() for size in given.shape for name in names_in(size)
        }
        if needed != sizes.keys():
            listed = ", ".join(sorted(needed)) or "none"
            raise ValueError(f"the sizes of this program's state are {listed}; got {[*sizes]}")
        known = {name: as_int(size, name, 1) for name, size in sizes.items()}
        self._buffers = {
            name: _make_zeros(given.bind_sizes(known)) for name, given in types.items()
        }
        used = {name: [self._buffers[x] for x in entry.state] for name, entry in entries.items()}
        self._places = {
            name: (tuple(x.shape for x in arrays), [x.ctypes.data for x in arrays])
            for name, arrays in used.items()
        }

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be copied; make a new one, and copy the buffers into it")

    @property
    def buffers(self) -> Mapping[str, np.ndarray]:
        return MappingProxyType(self._buffers)

    def run(self, entry: str, /, *arrays: Any, **named: Any) -> dict[str, np.ndarray]:
        """Call an entry, which reads these buffers and writes them in place.

        Args:
            entry: One of the program's `entries`.
            *arrays, **named: Its inputs apart from the buffers, as a program's call takes arrays.

        Returns:
            A dict of its outputs, apart from the buffers.

        Raises:
            ValueError, TypeError: If there is no such entry, or the inputs do not fit it.
            LayerError: If a layer fails. Some of the buffers may then have been written.
        """
        if (definition := self._entries.get(entry)) is None:
            raise ValueError(f"there is no entry {entry!r}; there are {[*self._entries]}")
        if both := named.keys() & self._buffers.keys():
            raise TypeError(f"{min(both)} is a buffer of the state, and not an input")
        buffers = {name: self._buffers[name] for name in definition.state}
        given = arguments.order_arguments(definition, arrays, named | buffers)
        inputs = arguments.as_arrays(definition, given)[: len(given) - len(buffers)]
        try:
            return dict(zip(definition.output_names, self._run(entry, inputs), strict=False))
        except LayerError:
            raise
        except (ValueError, OverflowError) as error:
            raise arguments.signature_error(ValueError, error, definition) from None

    def _run(self, entry: str, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The arrays are contiguous, and of the entry's types."""
        definition, engine = self._entries[entry], self._engine()
        shapes, addresses = self._places[entry]
        plan = engine.entry_plan(definition, tuple([array.shape for array in arrays]) + shapes)
        results: list[Any] = engine.run(plan, arrays, state=addresses).results
        for result in results:
            if isinstance(result, LayerError):
                raise result
        return results
