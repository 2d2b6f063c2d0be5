"""i8mm under qemu, and AMX under Bochs."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import bochs
import numpy as np
import pytest
import torch
from assembly import innermost_loops
from bochs import SAPPHIRE_RAPIDS
from elf import undefined_symbols
from emulation import detect_emulated_host
from integer_builds import run_first_task_on_arm, with_feature
from references import ACTIVATIONS

import blockwright as bw
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.integer import launch, tiles
from blockwright.cpu.sparse import amx_forward
from blockwright.cpu.sparse.launch import SparseCall
from blockwright.jit import amx, compiler, kernel, listing, native_pool
from blockwright.jit.scalars import bf16, f32, q8
from blockwright.weights.table import formats_for

I8MM = with_feature("neon", "dotprod,+i8mm")


@pytest.fixture
def loaded(monkeypatch):
    """The kernels that launchers ask for. None is compiled, and AMX is permitted."""
    kernels = []
    monkeypatch.setattr("blockwright.cpu.common.launch.load", lambda k, _: kernels.append(k))
    monkeypatch.setattr(amx, "_ask_permission", lambda: True)
    return kernels


def machine(build, threads=1):
    return Machine(build, native_pool.shared_pool(), threads)


def bind(call, x, values, outs, **epilogue):
    y, scratch = np.full((len(x), outs), np.nan, "f"), np.full(call.scratch_bytes, 255, "B")
    operands = {"gate": None, "bias": None, "scales": None, "residual": None} | epilogue
    return call.bind(scratch=scratch, inputs=x, values=values, outputs=y, **operands), y


class WholeNumbers:
    """Each row spans 253, so that its step is 1 and its results are the integer sums themselves."""

    def __init__(self, rows, outs, ins, block, density, least_weight=-127):
        random = np.random.default_rng(0)
        self.layout = layout = bw.patterns.random((outs, ins), block, density, seed=0)
        weight = random.integers(least_weight, 128, (outs, ins))
        weight[0], weight[1] = 127, least_weight
        blocks = layout.pack(weight.astype(np.int8))
        self.weight = layout.unpack(blocks).astype(np.int64)
        self.values = np.ascontiguousarray(formats_for("int8")["int8"].to_words(blocks.mT))
        levels = random.integers(0, 254, (rows, ins))
        levels[0], levels[:, 0], levels[:, -1] = 253, 0, 253
        self.x = levels - random.integers(0, 254, (rows, 1))

    def prepare(self, build):
        (outs, ins), sums = (
            self.layout.shape,
            formats_for("int8")["int8"].sum_outputs(self.values, self.layout),
        )
        described = SparseCall(self.layout, f32, len(self.x), ins, outs, storage=q8)
        call = launch.forward(described, None, machine(build), sums)
        return bind(call, self.x.astype("f"), self.values, outs, scales=np.ones(outs, "f"))


@pytest.mark.parametrize(
    "sizes",
    [
        (37, 150, 203, (16, 4), 0.4),
        (5, 17, 3, (16, 4), 1.0),
        (12, 64, 256, (32, 128), 1.0),
        (31, 70, 203, (16, 8), 0.3),
        (13, 40, 100, (32, 12), 0.6),
    ],
    ids=str,
)
def test_smmla_gives_the_exact_sums(sizes, loaded, tmp_path):
    case, build = WholeNumbers(*sizes), detect_emulated_host("max")
    call, y = case.prepare(build)
    assert loaded[0].tile.instruction == "smmla"
    found = run_first_task_on_arm(loaded[0], call, y, build, "max", tmp_path)
    np.testing.assert_array_equal(found, (case.x @ case.weight.T).astype("f"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        (5, 17, 30, (16, 32), 1.0),
        (32, 64, 256, (32, 128), 1.0),
        (49, 150, 200, (32, 40), 1.0),
        (70, 90, 300, (16, 64), 0.3),
    ],
    ids=str,
)
def test_amx_gives_the_exact_sums(sizes, loaded, tmp_path):
    case = WholeNumbers(*sizes, least_weight=0)
    call, y = case.prepare(SAPPHIRE_RAPIDS)
    assert loaded[0].tile.instruction == "tdpbusd"
    found = bochs.run(loaded[0], call, y, tmp_path)
    np.testing.assert_array_equal(found, (case.x @ case.weight.T).astype("f"))


@pytest.mark.slow
def test_negative_weights_reach_amx_unchanged(loaded, tmp_path):
    """Bochs 3.0 reads every byte as unsigned, which adds 256 x the input's byte for each."""
    case = WholeNumbers(33, 40, 128, (32, 64), 1.0)
    call, y = case.prepare(SAPPHIRE_RAPIDS)
    found, exact = bochs.run(loaded[0], call, y, tmp_path), case.x @ case.weight.T
    input_bytes = case.x - case.x.min(1, keepdims=True) + 1
    misread = exact + 256 * input_bytes @ (case.weight < 0).T
    assert any((found == wanted.astype("f")).all() for wanted in (exact, misread))


class Bfloat16Case:
    def __init__(self, rows, outs, ins, block, density, activation=None):
        random = np.random.default_rng(0)
        self.layout = layout = bw.patterns.random((outs, ins), block, density, seed=0)
        weight, self.x, self.bias, self.residual = (
            random.standard_normal(shape, "f")
            for shape in ((outs, ins), (rows, ins), outs, (rows, outs))
        )
        blocks, self.activation = layout.pack(self.round(weight)), activation
        self.weight = layout.unpack(blocks).astype(float)
        blocks = np.where(layout.pack(np.ones_like(weight)), blocks, np.float32("nan"))
        self.values = np.ascontiguousarray(blocks.mT.view("u4") >> 16, "u2")

    @staticmethod
    def round(x):
        return torch.from_numpy(x).bfloat16().float().numpy()

    def launch(self, rows, build=SAPPHIRE_RAPIDS, threads=1, is_invariant=True):
        outs, ins = self.layout.shape
        call = SparseCall(self.layout, f32, rows, ins, outs, storage=bf16, residual=True)
        call = call._replace(batch_invariant=is_invariant)
        return amx_forward.forward(call, self.activation, machine(build, threads))

    def run(self, rows, folder, threads=1):
        x, outs = self.x[rows], self.layout.shape[0]
        product = self.launch(len(x), threads=threads)
        epilogue = {"bias": self.bias, "residual": self.residual[rows]}
        return bochs.run(
            product.kernel, *bind(product.call, x, self.values, outs, **epilogue), folder
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 17, 1, (32, 1), 1.0, "relu"),
        (32, 64, 128, (32, 128), 1.0),
        (49, 70, 203, (32, 29), 1.0, "gelu"),
        (17, 100, 77, (64, 20), 1.0),
        (70, 90, 281, (16, 64), 0.25),
        (300, 20, 2100, (32, 32), 0.5),
    ],
    ids=str,
)
def test_amx_multiplies_bfloat16(sizes, loaded, tmp_path):
    case = Bfloat16Case(*sizes)
    x = case.round(case.x).astype(float)
    wanted = ACTIVATIONS[case.activation](x @ case.weight.T + case.bias + case.residual)
    error = abs(case.run(slice(None), tmp_path) - wanted) / (1 + abs(x) @ abs(case.weight.T))
    assert error.max() < 1e-6


@pytest.mark.slow
def test_a_bfloat16_row_does_not_depend_on_the_others(loaded, tmp_path):
    case = Bfloat16Case(50, 96, 200, (32, 100), 1.0)
    case.x[36] = np.nan
    together = case.run(slice(None), tmp_path, threads=2)
    assert np.isnan(together).any(1).nonzero()[0].tolist() == [36]
    np.testing.assert_array_equal(case.run(slice(37, 38), tmp_path), together[37:38])


@pytest.mark.parametrize(
    ("instruction", "block"),
    [("smmla", (16, 4)), ("smmla", (32, 128)), ("tdpbusd", (32, 128)), ("tdpbf16ps", (32, 128))],
    ids=str,
)
def test_the_loops_call_nothing_and_do_not_spill(instruction, block, loaded):
    build, sizes = I8MM if instruction == "smmla" else SAPPHIRE_RAPIDS, (64, 64, 128, block, 1.0)
    if instruction == "tdpbf16ps":
        Bfloat16Case(*sizes).launch(64)
    else:
        WholeNumbers(*sizes).prepare(build)
    assert undefined_symbols(compiler.to_object(kernel.generate(loaded[0], build), build)) == []
    text = listing.assembly(loaded[0], build)
    assert text.count("ldtilecfg") == text.count("tilerelease") == (not build.is_arm)
    loops = innermost_loops(text)
    loops = [loop for loop in loops if any(instruction in line for line in loop.instructions)]
    assert loops
    assert not any(loop.spills for loop in loops)


def test_few_rows_and_thin_blocks_are_left_to_the_vector_kernels(loaded):
    for build, rows, cols in ((I8MM, 4, 128), (SAPPHIRE_RAPIDS, 4, 128), (SAPPHIRE_RAPIDS, 64, 4)):
        assert not isinstance(tiles.tile(build, 32, rows, cols), tiles.MatrixTile)
    assert Bfloat16Case(1, 32, 64, (32, 64), 1.0).launch(1, is_invariant=False) is None
    assert Bfloat16Case(64, 32, 64, (16, 1), 0.5).launch(64) is None
    assert Bfloat16Case(64, 32, 64, (8, 32), 1.0).launch(64) is None


@pytest.mark.parametrize(("answer", "is_used"), [(0, True), (-1, False)])
def test_amx_needs_the_permission_of_linux(answer, is_used, monkeypatch):
    asked = set()

    def syscall(*words):
        asked.add(tuple(word.value for word in words))
        return answer

    monkeypatch.setattr(amx, "host", lambda: SAPPHIRE_RAPIDS)
    monkeypatch.setattr(amx, "_ask_permission", amx._ask_permission.__wrapped__)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(syscall=syscall))
    assert isinstance(tiles.tile(SAPPHIRE_RAPIDS, 32, 64, 128), tiles.MatrixTile) == is_used
    assert amx.is_usable(SAPPHIRE_RAPIDS, "amx-bf16") == is_used
    assert not amx.is_usable(replace(SAPPHIRE_RAPIDS, isa="generic"), "amx-bf16")
    assert asked == {(158, 0x1023, 18)}
