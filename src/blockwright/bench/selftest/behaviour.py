"""Checks of what surrounds the kernels: streams, CUDA graphs, autocast and programs."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.bench.selftest import checks
from blockwright.bench.selftest.checks import differentiate, draw, require_close, require_same
from blockwright.core.errors import LayerError, WrongResultError
from blockwright.layout import Layout, masks, patterns
from blockwright.ops.attention.fused import attention
from blockwright.ops.functional import linear

_TOKENS, _INS, _OUTS = 256, 4096, 256  # so few tiles that a GPU splits their sums


def _as_heads(hidden: Tensor) -> Tensor:
    return hidden.view(1, _TOKENS, -1, 64).transpose(1, 2)


def _step(layout: Layout, x: Tensor, values: Tensor) -> Tensor:
    heads = _as_heads(linear(x, values, layout))
    return attention(heads, heads, heads, masks.causal(_TOKENS))


def _dense_step(layout: Layout, x: Tensor, values: Tensor) -> Tensor:
    heads = _as_heads(F.linear(x, layout.unpack(values)))
    return checks.dense_attention(heads, heads, heads, checks.as_tensor(masks.causal(_TOKENS), x))


class _TrainingStep:
    def __init__(self, like: Tensor) -> None:
        self._layout = layout = patterns.random((_OUTS, _INS), 64, 0.5, seed=0)
        self.inputs = [draw(like, _TOKENS, _INS), layout.pack(draw(like, _OUTS, _INS) / 128)]
        self._dy = _as_heads(draw(like, _TOKENS, _OUTS))

    def __call__(self) -> list[Tensor]:
        return differentiate(partial(_step, self._layout), self.inputs, self._dy)

    def measure_error(self, found: list[Tensor], dtype: torch.dtype) -> float:
        inputs = [x.to(dtype).double() for x in self.inputs]
        wanted = differentiate(partial(_dense_step, self._layout), inputs, self._dy)
        return require_close(found, wanted, dtype)


def _on_a_new_stream(run: Callable[[], list[Tensor]], like: Tensor) -> list[Tensor]:
    if not like.is_cuda:
        return run()
    with (
        torch.cuda.device(like.device),
        torch.cuda.stream(stream := torch.cuda.Stream(like.device)),
    ):
        results = [run() for _ in range(10)]
        stream.synchronize()
        for other in results[1:]:
            require_same(other, results[0], "beside another stream")
    return results[0]


def streams(like: Tensor) -> float:
    step = _TrainingStep(like)
    alone = step()
    error = step.measure_error(alone, like.dtype)  # which also waits for the device
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(partial(_on_a_new_stream, step), [like] * 4):
            require_same(found, alone, "in another thread")
    return error


def graphs(like: Tensor) -> float:
    step, graph = _TrainingStep(like), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    _on_a_new_stream(step, like)
    torch.cuda.set_sync_debug_mode("error")  # a warm call must never wait for the device
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        captured = step()
    # Other masks push this one's tables out of the cache, and junk takes any memory that is freed.
    heads = draw(like, 1, 1, 1, 64)
    for length in range(1, 100):
        attention(heads, heads, heads, masks.causal(length), q_offset=0)
    gc.collect()
    junk = [
        torch.full((2**n,), -1, dtype=torch.int32, device=like.device)
        for n in range(6, 18)
        for _ in range(64)
    ]
    for _ in range(2):
        step.inputs[0].normal_()
        graph.replay()
        require_same(captured, step(), "in a graph")
    del junk
    return step.measure_error(captured, like.dtype)


def autocast(like: Tensor) -> float:
    step = _TrainingStep(like.float())
    with torch.autocast(like.device.type, like.dtype):
        found = step()
    if (dtypes := [x.dtype for x in found]) != [like.dtype, torch.float32, torch.float32]:
        raise WrongResultError(f"the value and its gradients have the dtypes {dtypes}")
    return step.measure_error(found, like.dtype)


# Written out, since exporting a model would run the CPU's kernels, which a GPU image may lack.
_PROGRAM = """
size batch from 1 to 64
inputs ["ids"]
outputs ["y"]
main(%ids: int64[batch, 9])
  %x = gather(@table, %ids, _) in "embedding"
  %y = linear(%x, @values, _, _, _, outs=256, layout=blocks([256, 256], [64, 64], @starts, @cols))
  %z = gelu(%y)
  return %z
"""


def program(like: Tensor) -> float:
    from blockwright.runtime import assemble  # only here, since it needs more than PyTorch

    layout, table = patterns.random((256, 256), 64, 0.5, seed=0), torch.randn(50, 256)
    values = torch.randn(layout.nnz, 64, 64) / 16
    tensors = {"table": table.numpy(), "values": values.mT.contiguous().numpy()}
    tensors |= {"starts": layout.row_starts, "cols": layout.block_cols}
    loaded, errors = assemble(_PROGRAM, tensors, device=str(like.device)), []
    # A GPU runs a shape, then captures it, and then replays it.
    for ids in (torch.randint(50, (rows, 9)) for rows in (4, 4, 2, 4, 2, 2, 4)):
        wanted = nn.functional.gelu(table[ids].double() @ layout.unpack(values).double().T)
        found = torch.tensor(loaded.submit(ids).result()["y"])
        errors.append(require_close([found], [wanted], like.dtype))
    try:
        loaded(np.full((4, 9), 50))
    except LayerError:
        loaded.profile(ids)
        return max(errors)
    raise WrongResultError("an index that is out of range raised no error")
