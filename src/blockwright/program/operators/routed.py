"""Linear layers with a weight for each expert, of which each row reads only those that it chose."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from blockwright.cpu import tuned
from blockwright.cpu.fused.routing import RoutingCall, SortByExpert
from blockwright.cpu.integer import launch as integer_launch
from blockwright.cpu.sparse import groups, launch
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit.call import Argument, Call
from blockwright.jit.streams import STEP
from blockwright.program.graph import Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import Region
from blockwright.program.operators.gather import Gather
from blockwright.program.operators.integer import IntegerLinear
from blockwright.program.operators.products import BFloat16Linear, Linear
from blockwright.program.sizes import may_match
from blockwright.weights.blocks import STRIP, strip_layout

_SORTING_COST = 20  # of one choice, in multiplications


def describe_bad_choice(choice: int, experts: int) -> str:
    return f"expert {choice} is out of range for {experts} experts"


@dataclass(frozen=True)
class RoutedLinear(Linear):
    """From [tokens, 1 or top_k, in] to [tokens, top_k, outs / experts].

    The experts' weights and biases are stacked. The choices, [tokens, top_k, 1], stand where a
    residual would.
    """

    name = "routed_linear"
    reads_windows = False
    experts: int = field(default=1, kw_only=True)

    @property
    def stacked(self) -> Linear:
        """The layer that gives every expert's outputs."""
        unrouted: Any = type(self).__bases__[-1]
        return unrouted(**{one.name: getattr(self, one.name) for one in fields(unrouted)})  # type: ignore[no-any-return]

    def infer(  # type: ignore[override]
        self, x: Type, values: Type, scales: Type | None, bias: Type | None, choices: Type
    ) -> Type:
        self.stacked.infer(x, values, scales, bias, None)
        return self._infer_result(x, choices)

    def _infer_result(self, x: Type, choices: Type) -> Type:
        height = self.layout.block[0] if self.layout else STRIP
        is_whole = 0 < self.experts <= self.outs and self.outs % (self.experts * height) == 0
        require(is_whole, f"each expert must have whole strips of {height} outputs")
        are_choices = choices.dtype == "int64" and choices.shape[2:] == (1,)
        require(are_choices and x.rank == 3, "the choices must be int64[tokens, top_k, 1]")
        shapes = choices.shape[:2], (choices.shape[0], 1)
        require(any(may_match(x.shape[:2], one) for one in shapes), "x does not fit the choices")
        return x.with_shape([*choices.shape[:2], self.outs // self.experts])

    def reference(self, x: np.ndarray, values: np.ndarray, *others: Any) -> np.ndarray:
        scales, bias, choices, *factors = others
        for choice in choices[(choices < 0) | (choices >= self.experts)][:1]:
            raise ValueError(describe_bad_choice(choice, self.experts))
        every = self.stacked.reference(x, values, scales, bias, None, *factors)
        by_expert = every.reshape(*x.shape[:2], self.experts, self.outs // self.experts)
        return np.take_along_axis(by_expert, choices[..., None], 2)[:, :, 0]

    def _sort_choices(self, lowering: Lowering, choices: Region, repeats: int) -> list[Region]:
        """The offsets, sources and places of a `RoutingCall`."""
        sizes = self.experts + 2, choices.size, choices.size
        written = [lowering.empty(Type("int64", (size,))) for size in sizes]
        given = choices.size, self.experts, repeats, STEP, lowering.contiguous(choices)
        call = Call(
            lowering.machine.load_kernel(SortByExpert()), RoutingCall[Argument](*given, *written)
        )
        cost, experts = choices.size * _SORTING_COST, self.experts
        lowering.add_step(
            call, written, cost, explain=lambda one: describe_bad_choice(one, experts)
        )
        return written

    def _launch_groups(
        self, lowering: Lowering, call: SparseCall, values: Region, factors: Region | None
    ) -> tuple[Call, int]:
        """With its number of spans."""
        call = call._replace(rounds_inputs=self.activations == BFloat16Linear.activations)
        prepared = launch.forward(call, self.activation, lowering.machine)
        return prepared.call, prepared.spans

    def lower(  # type: ignore[override]
        self, lowering: Lowering, result: Type, x: Region, values: Region, *others: Region | None
    ) -> Region:
        (tokens, top_k, outs), ins, machine = result.dims, x.shape[2], lowering.machine
        (scales, bias, choices, factors), count = (*others, None)[:4], tokens * top_k
        assert choices is not None
        offsets, sources, places = self._sort_choices(lowering, choices, top_k // x.shape[1])
        table = lowering.reshape(x, (x.size // ins, ins))
        rows = Gather().lower(lowering, Type("float32", (count, ins)), table, sources, None)
        layout = self.layout or strip_layout(self.outs, ins)
        plan = groups.plan_groups(layout, self.experts, count, machine.threads, most_rows=tokens)
        call = self._describe_call(lowering, (plan.usual_rows, ins), ins, values, None)
        call = call._replace(outputs_stride=outs, groups=plan)
        unbound, spans = self._launch_groups(lowering, call, values, factors)
        tasks = lowering.empty(Type("int64", (plan.most_tasks, groups.TASK_WORDS)))
        writing = groups.write_tasks(plan, spans, offsets, tasks, machine)
        lowering.add_step(writing, [tasks], tasks.size)
        operands = rows, values, scales, bias, None
        products = self._add_step(
            lowering, unbound.bind(tasks=tasks), Type("float32", (count, outs)), operands
        )
        return Gather().lower(
            lowering, result, products, lowering.reshape(places, (tokens, top_k)), None
        )


@dataclass(frozen=True)
class RoutedBFloat16Linear(RoutedLinear, BFloat16Linear):
    name = "routed_bfloat16_linear"


@dataclass(frozen=True)
class RoutedIntegerLinear(RoutedLinear, IntegerLinear):  # type: ignore[misc]
    """All the experts share any factors, and the rotation."""

    name = "routed_integer_linear"

    def infer(  # type: ignore[override]
        self,
        x: Type,
        values: Type,
        scales: Type | None,
        bias: Type | None,
        choices: Type,
        factors: Type | None = None,
    ) -> Type:
        self.stacked.infer(x, values, scales, bias, None, factors)  # type: ignore[call-arg]
        return self._infer_result(x, choices)

    def _launch_groups(
        self, lowering: Lowering, call: SparseCall, values: Region, factors: Region | None
    ) -> tuple[Call, int]:
        machine = tuned.integer_machine(call, lowering.machine)
        sums = lowering.constant(self._sum_weights(values, call.layout))
        factors = factors and lowering.contiguous(factors)
        inputs = integer_launch.IntegerInputs(factors=factors, rotation=self.rotation)
        return integer_launch.forward(call, self.activation, machine, sums, inputs), 1
