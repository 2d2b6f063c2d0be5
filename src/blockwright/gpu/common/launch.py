"""Starting a kernel: on the device, in Triton's interpreter, or only on record."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton

from blockwright.gpu.common import device
from blockwright.gpu.common.specialising import Variant, classify, load_variant, rebuild
from blockwright.gpu.common.tiles import GpuTile
from blockwright.tuning.gpu_info import GpuInfo

_NO_HOOKS = None, None, None

_recorded: ContextVar[list[Variant] | None] = ContextVar("recorded", default=None)


@contextmanager
def record_launches(gpu: GpuInfo) -> Iterator[list[Variant]]:
    """What launchers would start on this GPU. No kernel runs."""
    variants: list[Variant] = []
    token = _recorded.set(variants)
    try:
        with device.assume_gpu(gpu):
            yield variants
    finally:
        _recorded.reset(token)


def _for_interpreter(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return rebuild(type(argument), [_for_interpreter(member) for member in argument])
    if isinstance(argument, int | float):
        return int(argument) if isinstance(argument, int) else float(argument)
    return argument


class _LoadedKernel(NamedTuple):
    """A variant on its device, with what Triton's launcher takes besides the arguments."""

    run: Any
    function: Any
    metadata: Any
    constants: tuple[None, ...]
    """The launcher wants a place for each, and passes over it."""
    device_index: int
    driver: Any

    def start(self, programs: int, arguments: Sequence[Any]) -> None:
        run, function, metadata, constants, index, driver = self
        if driver.get_current_device() != index:
            with torch.cuda.device(index):
                return self.start(programs, arguments)
        stream = driver.get_current_stream(index)
        run(programs, 1, 1, stream, function, metadata, *_NO_HOOKS, *arguments, *constants)
        return None


class Launcher:
    """A kernel with its tile and its constants, for calls on one device."""

    def __init__(self, kernel: Any, tile: GpuTile, **constants: Any) -> None:
        self._kernel, self._tile, self._constants = kernel, tile, constants
        self.loaded: dict[Hashable, _LoadedKernel] = {}

    def start(self, programs: int, arguments: tuple[Any, ...], key: Hashable = None) -> None:
        """The first argument is a tensor, or begins with one.

        Finding the variant takes longer than a small kernel does. So a caller may give a `key`,
        which promises that arguments with equal keys are of the same kinds.
        """
        recorded = _recorded.get()
        if recorded is None and (loaded := self.loaded.get(key)) is not None:
            loaded.start(programs, arguments)
            return
        kernel, constants = self._kernel, self._constants
        variant = Variant(kernel, classify(arguments), tuple(constants.items()), self._tile)
        if recorded is not None:
            recorded.append(variant)
        elif programs and not isinstance(kernel, triton.JITFunction):
            kernel[(programs,)](*_for_interpreter(arguments), **constants)
        elif programs:
            tensor = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
            with torch.cuda.device(index := tensor.get_device()):
                handles = load_variant(variant, device.gpu_of(tensor), index)[:3]
            places, driver = (None,) * len(constants), triton.runtime.driver.active
            loaded = _LoadedKernel._make((*handles, places, index, driver))
            loaded.start(programs, arguments)
            if key is not None:
                self.loaded[key] = loaded


class Launch:
    """A kernel with its grid and its later arguments. A call gives the earlier ones.

    Those are tensors or None, the first is a tensor, and each has the same dtype and device in
    every call. So a call needs only their addresses, and takes a few microseconds.
    """

    def __init__(
        self, kernel: Any, programs: int, tile: GpuTile, *later: Any, **constants: Any
    ) -> None:
        self._launcher, self._programs = Launcher(kernel, tile, **constants), programs
        self._later = later
        self._later_values = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in later]

    def __call__(self, *operands: Any) -> None:
        addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
        misalignment = tuple([address & 15 for address in addresses])
        if (loaded := self._launcher.loaded.get(misalignment)) is not None:
            loaded.start(self._programs, addresses + self._later_values)
        else:
            self._launcher.start(self._programs, operands + self._later, misalignment)
