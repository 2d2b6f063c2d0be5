"""Sorting a batch's choices of experts, by counting. Equal ones keep their order."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from blockwright.cpu.common import panels
from blockwright.jit import streams
from blockwright.jit.builder import Builder
from blockwright.jit.call import Field, Ptr, add_task_parameters, read_record
from blockwright.jit.pointers import Pointer
from blockwright.jit.scalars import i64
from blockwright.jit.values import Value


class RoutingCall(NamedTuple, Generic[Field]):
    """All its arrays are int64."""

    choice_count: Field
    experts: Field
    repeats: Field
    """How many consecutive choices share a row of input."""
    step: Ptr[Field]
    choices: Ptr[Field]
    offsets: Ptr[Field]
    """Gets where each expert's sorted rows begin, and their end. It has one more, to work in."""
    sources: Ptr[Field]
    """Gets each sorted row's row of input."""
    places: Ptr[Field]
    """Gets each choice's sorted row."""


@dataclass(frozen=True)
class SortByExpert:
    """It fails with a choice that is out of range."""

    name = "sort_by_expert"

    def emit(self, k: Builder) -> None:
        call = read_record(RoutingCall[Value], add_task_parameters(k)[0])
        choices, offsets, sources, places = (Pointer(address, i64) for address in call[4:])
        panels.clear(k, offsets, call.experts + 2)

        def read_choice(number: Value) -> Value:
            return choices[number].at_least(0).at_most(call.experts - 1)

        with k.loop(call.choice_count, name="count") as number:
            expert = read_choice(number)
            with k.when(~expert.equals(choices[number]), likely=False):
                streams.fail(call.step, choices[number])
            offsets[expert + 2] = offsets[expert + 2] + 1
        with k.loop(call.experts, name="sum") as expert:
            offsets[expert + 2] = offsets[expert + 2] + offsets[expert + 1]
        # Each expert's cursor stands one place on, and so ends as the next one's beginning.
        with k.loop(call.choice_count, name="place") as number:
            cursor = offsets + (read_choice(number) + 1)
            place = cursor[0]
            cursor[0], places[number], sources[place] = place + 1, place, number // call.repeats
