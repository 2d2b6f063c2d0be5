"""Private names of PyTorch and transformers are used in one file, and losing them is safe."""

import ast
import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close

import blockwright as bw

SOURCE = Path(bw.__file__).parent
LIBRARIES = ("torch", "transformers")
NAMED_TUPLE_MEMBERS = {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}
STANDARD_LIBRARY_MEMBERS = {*NAMED_TUPLE_MEMBERS, "_condition"}  # the last is a Future's
RAY_MEMBERS = {"_get_global_client"}  # tests/runtime/test_ray.py would show its loss
TORCH_MEMBERS = {*dir(torch.Tensor), *dir(nn.Module())}


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def root_name(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def private_uses(tree, ours, in_package):
    """The line and name of each. `ours` are defined anywhere in Blockwright."""
    libraries = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
            library, *rest = filter(None, path)
            libraries[(alias.asname or alias.name).partition(".")[0]] = library
            if library in LIBRARIES and any(map(is_private, rest)):
                yield node.lineno, ".".join([library, *rest])

    def is_theirs(owner, name):
        if root_name(owner) in libraries:
            return libraries[root_name(owner)] in LIBRARIES
        if name in TORCH_MEMBERS:  # a subclass may use what it defines or overrides
            return not (ast.unparse(owner) in ("self", "super()") and name in in_package)
        return name not in ours | STANDARD_LIBRARY_MEMBERS | RAY_MEMBERS

    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(owner, name)
                | ast.Call(
                    ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
                )
                | ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ast.Constant(name))
                | ast.Compare(ast.Constant(name), _, [ast.Call(ast.Name("vars"), [owner])])
            ) if is_private(name) and is_theirs(owner, name):
                yield node.lineno, name
            case ast.keyword(name) if is_private(name) and name not in ours:
                yield node.lineno, name
            case ast.Constant(str(text)) if re.fullmatch(r"(torch|transformers)[\w.]*\._\S*", text):
                yield node.lineno, text


def test_no_other_file_uses_a_private_name():
    trees = {
        path.relative_to(SOURCE): ast.parse(path.read_text(encoding="utf-8"))
        for path in SOURCE.rglob("*.py")
    }
    del trees[Path("interop/compat.py")]
    by_package = {}
    for path, tree in trees.items():
        by_package.setdefault(path.parts[0], set()).update(defined_names(tree))
    ours = set().union(*by_package.values())
    uses = [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in private_uses(tree, ours, by_package[path.parts[0]])
    ]
    assert not uses, "move these into interop/compat.py:\n" + "\n".join(sorted(uses))


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch._compile import disable",
        "import torch; torch._C.has_mkl",
        "tensor._version",
        "self._parameters",
        "model.config._attn_implementation",
        "getattr(model, '_orig_mod', model)",
        "'_is_fsdp_managed_module' in vars(layer)",
        "cached_file(name, _raise_exceptions_for_gated_repo=False)",
        "sys.modules['torch._dynamo']",
    ],
)
def test_each_way_to_use_one_is_noticed(source):
    assert list(private_uses(ast.parse(source), set(), set()))


def load_compat():
    spec = importlib.util.find_spec("blockwright.interop.compat")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_without_private_names():
    """compat as it is under a PyTorch that has none. PyTorch itself needs them back afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(forward_ad, "_current_level")
        patch.delattr(torch.autograd.profiler, "_is_profiler_enabled")
        patch.setattr(nn.Module, "__init__", lambda self: None)
        patch.setattr(pkgutil, "resolve_name", mock.Mock(side_effect=AttributeError))
        return load_compat()


@pytest.fixture(scope="module")
def bare():
    return load_without_private_names()


@pytest.fixture(scope="module", params=["with private names", "without"])
def compat(request, bare):
    return bare if request.param == "without" else load_compat()


def test_this_pytorch_has_every_private_name():
    """Otherwise all is still right, but slower: find the name's successor."""
    missing, resolve = [], pkgutil.resolve_name

    def resolve_and_note(path):
        missing.append(path)
        target = resolve(path)
        missing.pop()
        return target

    with mock.patch.object(pkgutil, "resolve_name", resolve_and_note):
        compat = load_compat()
    assert not missing
    assert compat.HAS_GUARDS
    assert compat.is_unobserved(torch.ones(1))
    assert not compat.may_be_transformed()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_len_torch_dispatch_stack"),
        (torch._C, "_is_torch_function_mode_enabled"),
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C, "_is_any_autocast_enabled"),
        (torch.autograd.profiler, "_is_profiler_enabled"),
        (forward_ad, "_current_level"),
    ],
)
def test_without_any_one_query_every_call_takes_the_dispatcher(owner, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        compat = load_compat()
    assert not compat.is_unobserved(torch.ones(1))


@pytest.mark.parametrize(
    "guards",
    [None, lambda tensors: None, lambda *tensors, **_: SimpleNamespace(check=lambda *_: True)],
    ids=["gone", "other arguments", "passes anything"],
)
def test_nothing_repeats_unless_the_guards_work(monkeypatch, guards):
    monkeypatch.setattr(torch._C._dynamo.guards, "TensorGuards", guards)
    assert not load_compat().HAS_GUARDS


def test_questions_about_tensors(compat):
    x = torch.ones(3)
    assert compat.has_storage(x)
    assert not compat.has_storage(x.to_sparse())
    assert compat.is_zero_tensor(torch._efficientzerotensor(3))
    assert not compat.is_zero_tensor(torch.zeros(3))
    before = compat.version_of(x)
    assert compat.version_of(x.add_(1)) != before
    assert compat.empty_strided_cpu((2, 3), (1, 2), torch.float16).stride() == (1, 2)
    with FakeTensorMode(), torch.inference_mode():
        real = compat.real_tensor(np.arange(3))
    assert (type(real), real.is_inference(), real.tolist()) == (torch.Tensor, False, [0, 1, 2])


def test_questions_about_autograd(compat):
    x, answers = torch.ones(3, requires_grad=True), []
    assert not compat.is_transformed(x)
    assert not compat.is_in_backward()
    torch.vmap(lambda row: answers.append(compat.is_transformed(row)) or row)(x)
    with forward_ad.dual_level():
        answers.append(compat.is_transformed(forward_ad.make_dual(x, x)))
    x.register_hook(lambda grad: answers.append(compat.is_in_backward()))
    x.sum().backward()
    assert answers == [True] * 3


def test_a_modules_members(compat):
    norm, other = nn.BatchNorm1d(2), nn.ReLU()
    model = nn.Sequential(norm, norm)
    assert compat.children_of(model) == {"0": norm, "1": norm}
    assert not compat.parameters_of(model)
    assert compat.buffers_of(norm)["running_var"] is norm.running_var
    compat.set_child(model, "1", other)
    compat.set_parameter(norm, "bias", norm.weight)
    assert list(model) == [norm, other]
    assert compat.parameters_of(norm)["bias"] is norm.weight


def test_a_compiled_module_is_unwrapped_whatever_its_child_is_called(compat):
    wrapper, layer = type("OptimizedModule", (nn.Module,), {})(), nn.ReLU()
    wrapper.renamed = layer
    assert compat.unwrap_compiled(wrapper) is compat.unwrap_compiled(layer) is layer


@pytest.mark.parametrize(
    "use",
    [
        lambda compat: compat.is_traced(),
        lambda compat: compat.check_size(True),
        lambda compat: compat.tree_leaves([1]),
        lambda compat: compat.gpu_sleep(1),
        lambda compat: compat.enable_forward_ad(True),
        lambda compat: compat.disable_subclass_functions(),
        lambda compat: compat.count_writes(object()),
        lambda compat: compat.base_of(object()),
        lambda compat: compat.has_hooks(object()),
        lambda compat: compat.has_gradient_hooks(object()),
        lambda compat: compat.overrides_conv_forward(object, object),
        lambda compat: compat.remove_ddp_hooks(object()),
    ],
)
def test_a_name_without_a_fallback_gives_the_version(bare, use):
    with pytest.raises(RuntimeError, match=f"torch {re.escape(torch.__version__)} no longer has"):
        use(bare)


@pytest.mark.parametrize("name", ["_apply", "_load_from_state_dict"])
@pytest.mark.parametrize("changed", [None, lambda self, other: None])
def test_a_method_that_layers_extend_must_be_as_they_expect(monkeypatch, name, changed):
    monkeypatch.setattr(nn.Module, name, changed)
    with pytest.raises(RuntimeError, match=f"needs Module.{name}"):
        load_compat().check_overridable()


def test_transformers_without_its_private_names(bare):
    transformers = pytest.importorskip("transformers")
    with pytest.raises(RuntimeError, match=f"transformers {transformers.__version__} no longer"):
        bare.attention_implementation(object())


def check_operators_without_private_names():
    """It must run in a new process, before the operators are registered."""
    sys.modules["blockwright.interop.compat"] = load_without_private_names()
    layer = bw.nn.Linear(8, 16, bw.patterns.random((16, 8), (8, 1), 0.7, seed=0))
    x, weight = torch.randn(4, 8, requires_grad=True), layer.layout.unpack(layer.values).detach()
    for _ in range(2):
        y = layer(x)
        assert_close(y, x @ weight.T + layer.bias)
        assert_close(torch.autograd.grad(y.sum(), x)[0], weight.sum(0).expand(4, 8))
    assert not any("Repeated" in str(key) for key in layer.layout._derived)
    assert_close(torch.func.jacrev(layer)(x[0]), weight)
    assert_close(bw.matmul(x, weight.T), x @ weight.T)

    q = torch.randn(1, 1, 16, 8)
    expected = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert_close(bw.attention(q, q, q, bw.masks.causal(16)), expected)

    operator = torch.ops.blockwright.matmul
    assert_close(torch.autograd.grad(operator(x, weight.T, 1.0).sum(), x)[0][0], weight.sum(0))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        operator(forward_ad.make_dual(x.detach(), x.detach()), weight.T, 1.0)


def test_operators_give_the_same_values_without_private_names():
    subprocess.run([sys.executable, __file__], check=True, timeout=300)


if __name__ == "__main__":
    check_operators_without_private_names()
