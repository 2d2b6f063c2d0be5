"""Running a `Program`'s requests on a GPU, through its module."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from blockwright.core.errors import LayerError
from blockwright.exporter.program_module import ProgramModule, has_control_flow
from blockwright.ops.devices import require_dtype, require_gpu
from blockwright.program.definition import Definition
from blockwright.program.graph import Node
from blockwright.runtime.engine import Cancellation, RequestResults
from blockwright.runtime.plan import Timed

# For all programs, since one's capture of a graph forbids another to wait for the same device.
_device_locks: dict[torch.device, threading.Lock] = defaultdict(threading.Lock)


class _LayerTimer:
    """Marks each node with an NVTX range, and times it by the device's events."""

    def __init__(self) -> None:
        self._began, self._origin = time.perf_counter(), self._record_event()
        self._marks: list[tuple[Node, Any, Any]] = []

    @staticmethod
    def _record_event() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def mark(self, node: Node) -> Iterator[None]:
        torch.cuda.nvtx.range_push(f"{node.layer} {node.op.name}".lstrip())
        try:
            start = self._record_event()
            yield
            self._marks.append((node, start, self._record_event()))
        finally:
            torch.cuda.nvtx.range_pop()

    def timings(self) -> list[Timed]:
        def clock(event: Any) -> float:
            event.synchronize()
            return self._began + float(self._origin.elapsed_time(event)) / 1e3

        return [
            Timed(node.op.name, node.layer, 0, clock(start), clock(end))
            for node, start, end in self._marks
        ]


class DeviceEngine:
    """One request runs at a time. Arrays go to the device, and results come back as arrays."""

    def __init__(self, definition: Definition, device: str, dtype: str) -> None:
        self.device, self._dtype = require_gpu(device, "device"), require_dtype(dtype, "dtype")
        self._lock = _device_locks[self.device]
        self._modules: dict[tuple[str, ...], ProgramModule] = {}
        with self._lock:
            self._module_for(definition)

    def _module_for(self, definition: Definition) -> ProgramModule:
        """A request that lacks an input runs the part of the program that does not need it."""
        if (module := self._modules.get(definition.input_names)) is None:
            with torch.inference_mode(False):
                module = ProgramModule(definition, cuda_graphs=not has_control_flow(definition))
                self._modules[definition.input_names] = module.to(self.device, self._dtype)
        return module

    def run(
        self,
        definition: Definition,
        arrays: Sequence[np.ndarray],
        cancellation: Cancellation | None,
        *,
        timed: bool,
    ) -> RequestResults:
        @contextmanager
        def observe(node: Node) -> Iterator[None]:
            if cancellation is not None and cancellation.is_set:
                raise CancelledError
            if timer is None:
                yield
            else:
                with timer.mark(node):
                    yield

        with (
            self._lock,
            torch.cuda.device(self.device if self.device.type == "cuda" else -1),
            torch.autocast(self.device.type, enabled=False),
        ):
            module, timer = self._module_for(definition), _LayerTimer() if timed else None
            # A graph cannot be stopped or timed node by node, but only a loop could go on for long.
            is_observed = timed or not module.cuda_graphs
            results = module.run_request(arrays, observe if is_observed else None)
            outputs = [
                result
                if isinstance(result, LayerError)
                else result.to(getattr(torch, value.dtype)).cpu().numpy()
                for result, value in zip(results, definition.graph.outputs, strict=True)
            ]
            return RequestResults(outputs, timer.timings() if timer else [])
