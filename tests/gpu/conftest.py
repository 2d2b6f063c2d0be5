"""Here the operators run on the Triton kernels: on a GPU if there is one, or else interpreted."""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ops.conftest import _fresh_compiler, case
from torch.utils._pytree import tree_map_only

from blockwright.interop import compat
from blockwright.ops import devices

__all__ = ["_fresh_compiler", "case"]

HAS_GPU = torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name != "gpu" or HAS_GPU:
            continue
        if torch.bfloat16 in getattr(getattr(item, "callspec", None), "params", {}).values():
            item.add_marker(pytest.mark.skip(reason="the interpreter's bf16 dot is wrong"))


@pytest.fixture(autouse=True)
def _exact_and_untuned(monkeypatch):
    """Tuning would compile each kernel five times over."""
    monkeypatch.setenv("BLOCKWRIGHT_AUTOTUNE", "0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """It sets up the language again at each call of a helper, where once a launch will do.

    It also works out tests for overflow, which only a debugging build would look at.
    """
    from triton.runtime import interpreter

    ready, set_up, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def once(function):
        if function.__module__ in ready:
            return None
        ready.add(function.__module__)
        return set_up(function)

    def afresh(*args, **kwargs):
        ready.clear()
        return launch(*args, **kwargs)

    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    monkeypatch.setattr(interpreter, "_patch_lang", once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", afresh)


@pytest.fixture(autouse=True)
def _uniform_dot(monkeypatch):
    """A GPU sums each element of a product alike. Some of OpenBLAS's kernels do not."""
    from triton.runtime import interpreter

    def matmul(a, b, dtype=None):
        if a.dtype.kind != "f":
            return np.matmul(a, b, dtype=dtype)
        return np.matmul(a, b, dtype=np.float64).astype(dtype or a.dtype)

    monkeypatch.setattr(interpreter, "np", SimpleNamespace(**vars(np) | {"matmul": matmul}))


def _move(tensor, device):
    """With its strides, its gaps and its sign bit."""
    storage = tensor.untyped_storage().to(device=torch.device(device))
    plain = torch.empty(0, dtype=tensor.dtype, device=device)
    plain.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch._neg_view(plain) if tensor.is_neg() else plain


def _on_the_gpu(function, *arguments):
    def to_cpu(result):
        if callable(result):
            return lambda: to_cpu(result())
        if isinstance(result, tuple):
            return tuple(map(to_cpu, result))
        return None if result is None else _move(result, "cpu")

    return to_cpu(function(*tree_map_only(torch.Tensor, lambda t: _move(t, "cuda"), arguments)))


@pytest.fixture
def _gpu_kernels(monkeypatch):
    """A test's CPU tensors go to the GPU's launchers."""
    real = devices.gpu_module

    def wrap_module(name):
        functions = {n: f for n, f in vars(real(name)).items() if callable(f)}
        return SimpleNamespace(
            **{n: functools.partial(_on_the_gpu, f) for n, f in functions.items()}
        )

    monkeypatch.setattr(devices, "is_on_gpu", lambda tensor: not tensor.is_meta)
    if HAS_GPU:
        monkeypatch.setattr(devices, "gpu_module", wrap_module)
        monkeypatch.setattr(compat, "HAS_GUARDS", False)  # a repeated call would not be moved
