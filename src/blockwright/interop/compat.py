"""The only file that touches private names of PyTorch or transformers.

Any release may drop such a name. Each one here then gives way to a slower public equivalent, or
raises a `RuntimeError` that names the library's version when it is used; importing never fails.
Names on hot paths are looked up once, so that a call costs what the private one does.

Other files use underscored names of theirs in three ways only. A module extends `_apply` or
`_load_from_state_dict`, once `check_overridable` has passed, or defines an attribute that PyTorch
looks for in a look-alike. The exporter's table is keyed by the names of ATen operators, where one
that is renamed is refused as unsupported. And a saved config loses the keys that could name code.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from blockwright.interop.shards import is_sharded

PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


def _refuse(name: str, library: str = "torch") -> NoReturn:
    raise RuntimeError(
        f"this needs {name}, which {library} {sys.modules[library].__version__} no longer has; "
        f"upgrade Blockwright, or install an earlier {library}"
    )


def _find(path: str, fallback: Any) -> Any:
    """The object at `module:attribute`, or `fallback`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return fallback


def _require(path: str) -> Any:
    """The function at `module:attribute`, or one that raises when it is called."""
    return _find(path, lambda *args, **kwargs: _refuse(path.replace(":", ".")))


def _read(owner: object, name: str, library: str = "torch") -> Any:
    if not hasattr(owner, name):
        _refuse(name, library)
    return getattr(owner, name)


def _assume_true() -> bool:
    return True


# What watches or rewrites this thread's calls. Where PyTorch cannot be asked, something may.

_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _assume_true)
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _assume_true)
_has_functorch = _find("torch._C:_are_functorch_transforms_active", _assume_true)
_has_autocast = _find("torch._C:_is_any_autocast_enabled", _assume_true)
_is_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
# These two hold variables, which must be read anew on each call.
_profiler: Any = torch.autograd.profiler
if not hasattr(_profiler, "_is_profiler_enabled"):
    _profiler = SimpleNamespace(_is_profiler_enabled=True)
_forward_ad: Any = forward_ad
if not hasattr(_forward_ad, "_current_level"):
    _forward_ad = SimpleNamespace(_current_level=0)
_CAN_SEE_TRANSFORMS = _forward_ad is forward_ad and _has_functorch is not _assume_true


def is_unobserved(*tensors: object) -> bool:
    """Whether a call on `tensors` may skip PyTorch's dispatcher.

    It may if no compiler, tensor subclass, mode, transform, tracer, profiler or autocast has a say.
    """
    return not (
        is_dynamo_compiling()
        or not PLAIN_TYPES.issuperset(map(type, tensors))
        or _dispatch_modes()
        or _has_function_mode()
        or _has_functorch()
        or _has_autocast()
        or _is_tracing()
        or _profiler._is_profiler_enabled
        or _forward_ad._current_level >= 0
    )


def may_be_transformed() -> bool:
    """False only if neither `torch.func` nor forward-mode differentiation is at work."""
    return _forward_ad._current_level >= 0 or _has_functorch()  # type: ignore[no-any-return]


def is_transformed(tensor: Tensor) -> bool:
    """Whether a transform is at work. Where PyTorch cannot be asked, `tensor` decides."""
    if _CAN_SEE_TRANSFORMS:
        return _forward_ad._current_level >= 0 or _has_functorch()  # type: ignore[no-any-return]
    return is_functorch_wrapper(tensor) or _has_tangent(tensor)


def is_traced() -> bool:
    """Whether `torch.jit.trace` or a dispatch mode, such as `make_fx`, records calls."""
    if _dispatch_modes is _assume_true:
        _refuse("torch._C._len_torch_dispatch_stack")
    return _is_tracing() or _dispatch_modes() > 0  # type: ignore[no-any-return]


_graph_task = _find("torch._C:_current_graph_task_id", None)


def is_in_backward() -> bool:
    """Whether this thread is inside a backward pass, as when checkpointing recomputes a call."""
    if _graph_task is None:
        from torch.utils.module_tracker import ModuleTracker

        return ModuleTracker().is_bw  # type: ignore[no-any-return]
    return _graph_task() != -1  # type: ignore[no-any-return]


# Tensors


def _has_public_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _has_tangent(operand: object) -> bool:
    return isinstance(operand, Tensor) and forward_ad.unpack_dual(operand).tangent is not None


has_storage: Callable[[Tensor], bool] = _find("torch._C:_has_storage", _has_public_storage)
is_zero_tensor: Callable[[Tensor], bool] = _find(
    "torch:Tensor._is_zerotensor", lambda tensor: tensor.numel() > 0 and not tensor.data_ptr()
)
"""Whether it is one of autograd's tensors of zeros, which have no memory."""
is_functorch_wrapper: Callable[[Tensor], bool] = _find(
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    lambda tensor: torch.func.debug_unwrap(tensor, recurse=False) is not tensor,
)
version_of: Callable[[Any], object] = (
    attrgetter("_version") if _find("torch:Tensor._version", None) else lambda tensor: object()
)
"""A stamp that changes when a tensor is written in place, and may change at any other time."""
make_wrapper_subclass: Callable[..., Tensor] | None = _find(
    "torch:Tensor._make_wrapper_subclass", None
)
"""Makes a tensor without storage, of a class that has `__torch_dispatch__`."""
disable_subclass_functions = _require("torch._C:DisableTorchFunctionSubclass")
_disable_function_modes = _find("torch._C:DisableTorchFunction", None)
_disable_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", None)


def count_writes(tensor: Tensor) -> int:
    """How often it has been written in place. Unlike `version_of`, this is exact."""
    return _read(tensor, "_version")  # type: ignore[no-any-return]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = _read(tensor, "_base")
    return tensor if base is None else base


def real_tensor(array: Any) -> Tensor:
    """`torch.from_numpy`, whose result is an ordinary tensor even while a graph is traced."""
    if _disable_dispatch_modes is None or _disable_function_modes is None:
        with ThreadPoolExecutor(1) as pool:  # modes belong to a thread, and a new one has none
            return pool.submit(torch.from_numpy, array).result()
    with _disable_dispatch_modes(), _disable_function_modes(), torch.inference_mode(False):
        return torch.from_numpy(array)


# The guards of torch.compile, with which an eager call is repeated. Without them none is.

_TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards", None)
empty_strided_cpu: Callable[..., Tensor] = _find(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)


def guard_tensors(*tensors: Tensor) -> Callable[..., bool]:
    """A native test that tensors have the types, shapes, strides and dispatch state of these."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def _guards_work() -> bool:
    first, alike, longer = (real_tensor(np.zeros(size)) for size in (2, 2, 3))
    try:
        check = guard_tensors(first)
        return check(alike) and not check(longer)
    except (TypeError, AttributeError):  # the class is gone, or has another interface
        return False


HAS_GUARDS = _guards_work()


def unguarded_state(options: object, forks: int) -> tuple[object, ...]:
    """All that a call depends on and `guard_tensors` does not test, with the caller's part."""
    return (
        options,
        forks,
        get_num_threads(),
        is_grad_enabled(),
        _has_function_mode(),
        _profiler._is_profiler_enabled,
        _forward_ad._current_level,
    )


# Operators and autograd

check_size: Callable[[Any], None] = _require("torch:_check")
"""Tells `torch.export` that a relation between symbolic sizes holds."""
enable_forward_ad = _require("torch.autograd.forward_ad:_set_fwd_grad_enabled")
fused_lstm_cell = _find("torch:ops.aten._thnn_fused_lstm_cell", None)
gpu_sleep: Callable[[int], None] = _require("torch.cuda:_sleep")
scaled_mm: Callable[..., Tensor] = _require("torch:_scaled_mm")
tree_leaves: Callable[[Any], list[Any]] = _require("torch.utils._pytree:tree_leaves")
tree_map_only: Callable[..., Any] = _require("torch.utils._pytree:tree_map_only")
EXTENSION_PATH: str | None = _find("torch._C:__file__", None)
"""The shared library through which PyTorch's OpenMP runtime is found."""


def unchecked_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its search for transforms, for a caller that has ruled them out."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)  # type: ignore[no-any-return]


def register_autograd(
    library: torch.library.Library, operator: Any, backward: Any, setup_context: Any
) -> None:
    """`torch.library.register_autograd`, except that tangents are not dropped in silence."""
    try:
        autograd = _find("torch._library.autograd", None)
        record = autograd.make_autograd_impl(operator, autograd.Info(backward, setup_context))
        keys = ["Autograd"]
    except (TypeError, AttributeError):
        torch.library.register_autograd(
            operator, backward, setup_context=setup_context, lib=library
        )
        record = torch.library.get_kernel(operator, "AutogradCPU").call_boxed
        keys = ["AutogradCPU", "AutogradCUDA"]

    def run(keyset: Any, *arguments: Any) -> Any:
        if _forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"{operator} has no forward-mode derivative when it is called directly, as by an "
                "exported or traced graph; differentiate the original module or function"
            )
        return record(keyset, *arguments)

    for key in keys:
        library.impl(operator, run, key, with_keyset=True)


# The compiler

disable_compiler: Callable[..., Any] = _find(
    "torch._compile:_disable_dynamo", torch.compiler.disable
)
"""As `torch.compiler.disable`, but it imports the compiler only when the function is called."""


def mark_sizes_dynamic(parameter: str, buffer: str) -> None:
    """Have later graphs treat the sizes of parameters and buffers of these names as variables."""
    if "torch._dynamo" not in sys.modules:  # nothing has been compiled yet
        return
    # If this matches nothing, each new size is compiled again.
    pattern = rf".*\._(parameters\['{parameter}'\]|buffers\['{buffer}'\])$"
    config = torch.compiler.config
    if pattern not in config.dynamic_sources:
        config.dynamic_sources = ",".join(filter(None, [config.dynamic_sources, pattern]))


def unwrap_compiled(model: Any) -> Any:
    """The module that `torch.compile` wrapped, or else `model` itself."""
    if hasattr(model, "_orig_mod"):
        return model._orig_mod
    return next(model.children()) if type(model).__name__ == "OptimizedModule" else model


def bound_sympy(expression: Any, ranges: dict[Any, Any]) -> Any:
    """The range of an expression, given the ranges of `torch.export`'s symbols."""
    return _require("torch.utils._sympy.value_ranges:bound_sympy")(expression, ranges)


# Modules

_MODULE_ATTRIBUTES = set(vars(nn.Module()))


def _registry(attribute: str, list_members: str) -> Callable[[nn.Module], Mapping[str, Any]]:
    """A function from a module to its direct members by name. Those that are None may be absent."""
    if attribute in _MODULE_ATTRIBUTES:
        return attrgetter(attribute)
    return lambda module: {
        name: member
        for name, member in getattr(module, list_members)(remove_duplicate=False)
        if name and "." not in name
    }


# These skip Module.__getattr__, which is slow, and properties. torch.compile cannot trace them.
parameters_of = _registry("_parameters", "named_parameters")
buffers_of = _registry("_buffers", "named_buffers")
children_of = _registry("_modules", "named_modules")


def _can_override(name: str, last_parameter: str) -> bool:
    method = getattr(nn.Module, name, None)
    return method is not None and list(inspect.signature(method).parameters)[-1] == last_parameter


_CHANGED_METHODS = [
    name
    for name, last in (("_apply", "recurse"), ("_load_from_state_dict", "error_msgs"))
    if not _can_override(name, last)
]


def check_overridable() -> None:
    """Raise if PyTorch would pass over the methods by which our modules follow a move or a load."""
    if _CHANGED_METHODS:
        _refuse(f"Module.{_CHANGED_METHODS[0]}")


def set_child(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Replace a child, if possible without running registration hooks."""
    if "_modules" in _MODULE_ATTRIBUTES:
        parent._modules[name] = child
    else:
        parent.add_module(name, child)


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Replace a parameter, if possible without running registration hooks."""
    if "_parameters" in _MODULE_ATTRIBUTES:
        module._parameters[name] = parameter
    else:
        module.register_parameter(name, parameter)


_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def has_hooks(module: nn.Module) -> bool:
    """Whether the module itself has forward or backward hooks."""
    return any(_read(module, name) for name in _HOOKS)


def runs_hooks(module: nn.Module) -> bool:
    """Whether calling it runs any: its own, or those that are registered for every module."""
    return has_hooks(module) or any(_read(nn.modules.module, f"_global{name}") for name in _HOOKS)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return any(_read(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def overrides_conv_forward(subclass: type, conv_class: type) -> bool:
    return _read(subclass, "_conv_forward") is not _read(conv_class, "_conv_forward")


# DistributedDataParallel and FSDP2

_FSDP_MARK = "_is_fsdp_managed_module"


def remove_ddp_hooks(wrapper: nn.Module) -> None:
    """Stop a `DistributedDataParallel` from reducing its parameters' gradients."""
    _read(wrapper, "_remove_autograd_hooks")()


def is_under_fsdp(module: nn.Module) -> bool:
    """Without the mark, the parameters tell, except in the middle of a step."""
    return _FSDP_MARK in vars(module) or any(map(is_sharded, module.parameters(recurse=False)))


def remove_fsdp(module: nn.Module) -> None:
    """Remove what `fully_shard` added to this one module, but for its sharded parameters."""
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        states = _find("torch.distributed._composable_state:_module_state_mapping", None)
        if states is None or _FSDP_MARK not in vars(module):
            _refuse(f"FSDP's _module_state_mapping and {_FSDP_MARK}")
        states.pop(module, None)
        module.__class__ = type(module).__bases__[-1]
    for name, attribute in list(vars(module).items()):
        if name.startswith(("__composable_api_", _FSDP_MARK, "_fsdp_use_orig_params")):
            del vars(module)[name]
        elif name.endswith("_hooks") and isinstance(attribute, dict):
            for key in [key for key, hook in attribute.items() if _is_fsdp_hook(hook)]:
                del attribute[key]
                _read(module, "_forward_pre_hooks_with_kwargs").pop(key, None)


def _is_fsdp_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # load_state_dict's hooks come wrapped
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


# transformers


IMPLEMENTATION = "blockwright"
"""The name under which transformers knows our attention, and our experts."""


def attention_implementation(config: Any) -> str | None:
    """The name of the attention that a model with this configuration uses."""
    return _read(config, "_attn_implementation", "transformers")  # type: ignore[no-any-return]


def swap_experts_implementation(config: Any, name: str | None) -> str | None:
    """Set it for this configuration alone, and return what it was."""
    before = _read(config, "_experts_implementation_internal", "transformers")
    config._experts_implementation_internal = name
    return before  # type: ignore[no-any-return]


def apply_gate(experts: Any, sums: Tensor) -> Tensor:
    return _read(experts, "_apply_gate", "transformers")(sums)  # type: ignore[no-any-return]


def has_usual_gate(experts: Any) -> bool:
    """Whether the first half of the sums is activated, and multiplies the second."""
    usual = _find("transformers.integrations.moe:_default_apply_gate", object())
    return getattr(type(experts), "_apply_gate", None) is usual


def bind_operator_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All of a registered operator's arguments by name, with its defaults."""
    return {
        argument.name: args[number]
        if number < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for number, argument in enumerate(op._schema.arguments)
    }


def writes_to_arguments(op: Any) -> bool:
    return bool(_read(op, "_schema").is_mutable)
