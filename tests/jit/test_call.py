"""A call's arguments: packed for an eager launch, and supplied by each request to a plan."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest

import blockwright as bw
from blockwright.cpu.attention import launch
from blockwright.cpu.attention.arguments import AttentionSpec, CallArguments, Strided
from blockwright.cpu.common.backend import this_machine
from blockwright.cpu.dense.arguments import DenseOperands
from blockwright.cpu.dense.launch import DenseLaunch
from blockwright.jit import kernel
from blockwright.jit.call import (
    SCRATCH,
    Call,
    CallHeader,
    NamedAddress,
    RuntimeScalar,
    runtime_arguments,
)
from blockwright.jit.scalars import f32, f64
from blockwright.program.graph import Graph, Node, Operator, Type, Value
from blockwright.runtime.engine import Engine
from blockwright.runtime.plan import Plan

HEADER = CallHeader(1, 2, 3, 4)
KEYS, HEAD_SIZE = 100, 8


def test_a_record_declares_the_names_and_types_of_its_arguments():
    arguments = runtime_arguments(DenseOperands)
    assert arguments[:2] == (SCRATCH, NamedAddress("x"))
    assert arguments[-2:] == (RuntimeScalar("alpha", f64), RuntimeScalar("beta", f64))
    assert runtime_arguments(Strided, "0")[:2] == (
        NamedAddress("address0"),
        RuntimeScalar("batch0"),
    )


def test_an_eager_call_packs_its_constants_and_then_what_is_supplied():
    table = np.zeros(1)
    supplied = NamedAddress("x"), RuntimeScalar("count"), RuntimeScalar("alpha", f64)
    pack = Call(HEADER, [-5, 0.5, None, table, *supplied]).packer()
    words = *HEADER, -5, 0.5, 0, table.ctypes.data, 2**63, -1, 2.0
    assert pack(2**63, -1, 2) == struct.pack("5qd2qQqd", *words)
    with pytest.raises(TypeError, match="constants and then named arguments"):
        Call(HEADER, [*supplied, 1]).packer()


def test_binding_checks_names_and_types():
    call = Call(HEADER, [NamedAddress("x"), RuntimeScalar("count"), RuntimeScalar("alpha", f64)])
    assert call.bind(x=None, count=3, alpha=2).packer()() == struct.pack("6qd", *HEADER, 0, 3, 2)
    with pytest.raises(TypeError, match="no argument 'y'; it has x, count, alpha"):
        call.bind(y=0)
    for wrong in ({"x": 1.0}, {"count": SCRATCH}, {"alpha": RuntimeScalar("length")}):
        with pytest.raises(TypeError, match="must be"):
            call.bind(**wrong)


@dataclass(frozen=True)
class ScaledProduct(Operator):
    name = "scaled_product"

    def infer(self, a, b):
        return Type("float32", (a.shape[0], b.shape[1]))

    def lower(self, lowering, result, a, b):
        out = lowering.empty(result)
        dense = DenseLaunch(a.view, b.view, out.view, lowering.machine)
        (call,) = dense.bind(SCRATCH, a, b, out, alpha=RuntimeScalar("gain", f64))
        lowering.add_step(call, [out], cost=1)
        return out


@dataclass(frozen=True)
class DecodeStep(Operator):
    """One query attends to the first `length` entries of a KV cache."""

    name = "decode_step"
    length: object

    def infer(self, q, cache):
        return q

    def lower(self, lowering, result, q, cache):
        out, statistics = lowering.empty(result), lowering.empty(Type("float32", (1, 1, 2, 1)))
        spec = AttentionSpec(f32, HEAD_SIZE, HEAD_SIZE)
        call = launch.AttentionCall(bw.masks.full(KEYS), spec, 1, 1, 1, 1, range(1), 1.0)
        tensors = [
            Strided(region, *region.strides[:3]) for region in (q, cache, cache, out, statistics)
        ]
        arguments = CallArguments(self.length, 0, 0, None, None, 0)
        bound = launch.forward(call, lowering.machine).bind(arguments, tensors)
        lowering.add_step(bound, [out, statistics], cost=1)
        return out


def plan_for(operator, *arrays):
    inputs = tuple(Value(Type("float32", array.shape)) for array in arrays)
    return Plan(Graph(inputs, Node(operator, inputs).outputs), this_machine(1))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_each_request_supplies_a_real_scalar_to_one_plan():
    a, b = normal(5, 7), normal(7, 3)
    plan, engine = plan_for(ScaledProduct(), a, b), Engine(1)
    for gain in (0.5, -3):
        (out,) = engine.run(plan, [a, b], scalars={"gain": gain}).results
        np.testing.assert_allclose(out, gain * (a @ b), atol=1e-5)


def test_a_kv_cache_grows_with_no_new_plan_or_kernel():
    q, cache = normal(1, 1, 1, HEAD_SIZE) / 4, normal(1, 1, KEYS, HEAD_SIZE)
    plan = plan_for(DecodeStep(RuntimeScalar("length", bounds=(1, KEYS))), q, cache)
    engine, kernels = Engine(1), len(kernel.load_seconds())
    for length in (1, 70, KEYS, 2):
        (out,) = engine.run(plan, [q, cache], scalars={"length": length}).results
        weights = np.exp(q @ cache[:, :, :length].mT)
        np.testing.assert_allclose(out, weights @ cache[:, :, :length] / weights.sum(), atol=1e-5)
    assert len(kernel.load_seconds()) == kernels

    with pytest.raises(ValueError, match="length must be from 1 to 100, got 101"):
        engine.run(plan, [q, cache], scalars={"length": KEYS + 1})
    with pytest.raises(TypeError, match=r"length must be an int, got 2\.0"):
        engine.run(plan, [q, cache], scalars={"length": 2.0})
    with pytest.raises(TypeError, match="must supply the scalar 'length'"):
        engine.run(plan, [q, cache])


def test_a_plan_refuses_an_integer_that_it_could_not_check():
    q, cache = normal(1, 1, 1, HEAD_SIZE), normal(1, 1, KEYS, HEAD_SIZE)
    with pytest.raises(TypeError, match="'length' has no bounds"):
        plan_for(DecodeStep(RuntimeScalar("length")), q, cache)
