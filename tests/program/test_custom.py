"""Operators that users register."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import blockwright as bw


@torch.library.custom_op("acme::halves", mutates_args=())
def halves(x: torch.Tensor, scale: float = 2.0) -> tuple[torch.Tensor, torch.Tensor]:
    return scale * x[:, : x.shape[1] // 2], x.argmax(1)


halves.register_fake(lambda x, scale=2.0: (x[:, : x.shape[1] // 2].clone(), x.argmax(1)))


class Model(torch.nn.Module):
    def forward(self, x):
        first, largest = halves(x.flip(1), scale=3)
        return first + 1, largest


def types_of_halves(x, scale):
    return [("float32", (x.shape[0], x.shape[1] // 2)), ("int64", x.shape[:1])]


def assemble(name):
    body = f'main(%x: float32[n, 5])\n%y = custom(%x, operator="{name}") in "mine"\nreturn %y'
    return bw.runtime.assemble(f'size n from 1 to 99\ninputs ["x"]\noutputs ["y"]\n{body}')


def test_a_numpy_function_is_exported_and_the_file_holds_only_its_name(tmp_path):
    bw.runtime.register_operator(
        "acme.halves",
        types_of_halves,
        lambda x, scale: (scale * x[:, : x.shape[1] // 2], x.argmax(1)),
    )
    bw.export(Model(), (torch.randn(3, 8),), path := tmp_path / "model.bwx")
    program, x = bw.runtime.load(path, threads=2), torch.randn(5, 7)
    for run in program, program.interpret, bw.to_module(path):
        for found, wanted in zip(run(x).values(), Model()(x), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)
    load = [sys.executable, "-c", f"import blockwright as bw; bw.runtime.load({str(path)!r})"]
    error = subprocess.run(load, capture_output=True, text=True, check=False, cwd=tmp_path).stderr
    assert "needs the operator 'acme.halves'" in error

    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1")
    (info / "entry_points.txt").write_text("[blockwright.operators]\nacme.halves = acme")
    rule = "lambda x, scale: [('float32', (x.shape[0], x.shape[1] // 2)), ('int64', x.shape[:1])]"
    register = (
        f"import blockwright as bw; bw.runtime.register_operator('acme.halves', {rule}, print)"
    )
    (tmp_path / "acme.py").write_text(register)
    subprocess.run(load, check=True, cwd=tmp_path)


@pytest.mark.parametrize("shift", [2, 3])
def test_a_generated_kernel_stays_inside_its_tensors_and_is_not_stale(shift):
    def write(k, x, y):
        with k.loop(y.size + 99, start=-16, step=16) as at:
            y.store(at, x.load(at + shift, 16) * 2)

    bw.runtime.register_operator("acme.shift", lambda x: x, kernel=write)
    program, x = assemble("acme.shift"), np.arange(35, dtype=np.float32).reshape(7, 5)
    wanted = 2 * np.append(x.ravel()[shift:], [0] * shift).reshape(7, 5)
    for run in program, program.interpret:
        np.testing.assert_array_equal(run(x)["y"], wanted)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: x[0], r"gave \[\[5\]\], and not \[\[2, 5\]\]"),
        (lambda x: x * 1j, "gave complex64"),
        (lambda x: x.fill(0), "read-only"),
    ],
)
def test_a_function_that_fails_names_its_layer(function, message):
    bw.runtime.register_operator("acme.bad", lambda x: x, function)
    with pytest.raises(bw.runtime.LayerError, match=f"'mine'.*{message}"):
        assemble("acme.bad")(np.ones((2, 5), np.float32))


def test_a_registration_is_checked():
    with pytest.raises(ValueError, match="must be like"):
        bw.runtime.register_operator("swirl", print, print)
    with pytest.raises(TypeError, match="a function or a kernel"):
        bw.runtime.register_operator("acme.swirl", print)
