"""What a GPU kernel compiles to, for any card. It needs no GPU, and runs nothing."""

from dataclasses import dataclass
from typing import Any

import torch

from blockwright.core.integers import round_up
from blockwright.core.units import format_bytes
from blockwright.cpu.catalog import KINDS
from blockwright.gpu.common import launch
from blockwright.gpu.compiling import CompiledKernel, compile_launch
from blockwright.gpu.dense import gemm
from blockwright.gpu.tiles import FEW_ROWS, GpuTile
from blockwright.layout import masks, patterns
from blockwright.layout.geometry import Pair
from blockwright.ops import on_gpu
from blockwright.ops.attention import on_gpu as attention
from blockwright.ops.attention.on_cpu import Options
from blockwright.tuning.choice import RULE
from blockwright.tuning.gpu_info import GpuInfo

_DTYPES = "float32", "tfloat32", "float16", "bfloat16", "float64"


@dataclass(frozen=True)
class GpuKernelRequest:
    kind: str
    card: GpuInfo
    dtype: str = "bfloat16"
    block: Pair = (64, 64)
    rows: int = 4096
    shape: tuple[int, int, int, str] = (64, 4096, 4096, "NT")
    head_dim: int = 64
    gated: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"a kernel must be one of {', '.join(KINDS)}, got {self.kind!r}")
        dtypes = _DTYPES if self.kind in KINDS[:3] else _DTYPES[:-1]
        if self.dtype not in dtypes:
            raise ValueError(f"the dtype must be one of {', '.join(dtypes)}, got {self.dtype!r}")
        if self.kind == "gemm" and self.shape[0] > FEW_ROWS:
            raise ValueError(f"the GPU's gemm takes at most {FEW_ROWS} rows, got {self.shape[0]}")

    def _tensor(self, *shape: int) -> torch.Tensor:
        dtype = getattr(torch, self.dtype.removeprefix("t"))
        return torch.empty(shape, dtype=dtype, device="meta")

    def launch(self) -> None:
        """The real launchers, on tensors that hold nothing."""
        new = self._tensor
        if self.kind == "gemm":
            m, n, k, op = self.shape
            a, b = (
                new(m, k) if op[0] == "N" else new(k, m).T,
                new(k, n) if op[1] == "N" else new(n, k).T,
            )
            gemm.product(a, b, new(m, n), 1.0, RULE)
        elif self.kind in KINDS[:3]:
            outs, ins = (round_up(1024, 16 * side) for side in self.block)
            layout = patterns.random((outs, ins), self.block, 0.25, seed=0)
            x, dy, gate = (
                new(self.rows, ins),
                new(self.rows, outs),
                new(layout.nnz) if self.gated else None,
            )
            values = new(layout.nnz, *self.block[::-1]).mT
            if self.kind == "forward":
                on_gpu.linear(x, values, layout, new(outs), self.activation, gate)
            elif self.kind == "input-grad":
                on_gpu.transposed_linear(dy, values, layout, gate)
            else:
                on_gpu.sampled_matmul(dy.T, x.T, layout, gate)
        else:
            q, keys = (
                new(2, 8, self.rows, self.head_dim),
                new(2, 8, max(self.rows, 4096), self.head_dim),
            )
            options = Options(None, None, None, None, None, 0.0, 0, 0)
            given = q, keys, keys, masks.causal(keys.shape[2]), options
            if self.kind == "attention":
                attention.forward(*given)
            else:
                lse = q.new_empty(q.shape[:3], dtype=torch.float32)
                attention.backward((q, lse, q, lse), *given)


@dataclass(frozen=True)
class Inspection:
    card: GpuInfo
    kernels: list[tuple[GpuTile, CompiledKernel]]

    @property
    def fits(self) -> bool:
        return all(own.shared_bytes <= self.card.shared_bytes for _, own in self.kernels)

    @property
    def summary(self) -> dict[str, Any]:
        kernels = [
            {key: own for key, own in found._asdict().items() if key not in ("ir", "assembly")}
            | {"tile": tile._asdict()}
            for tile, found in self.kernels
        ]
        return {
            "isa": self.card.isa,
            "most_shared_bytes": self.card.shared_bytes,
            "kernels": kernels,
        }

    @property
    def views(self) -> dict[str, str]:
        return {
            "schedule": "\n".join(f"{own.name}: {tile}" for tile, own in self.kernels),
            "ir": "\n".join(own.ir for _, own in self.kernels),
            "assembly": "\n".join(own.assembly for _, own in self.kernels),
        }

    def lines(self) -> list[str]:
        lines = []
        for tile, own in self.kernels:
            used, most = (
                format_bytes(n, binary=True) for n in (own.shared_bytes, self.card.shared_bytes)
            )
            rows = {
                "Kernel": f"{own.name}, for {self.card.isa}",
                "Tile": "{} x {} x {}, {} warps, {} stages".format(*tile),
                "Matrix instructions": own.matrix_instructions,
                "Shared memory": f"{used} of {most}",
                "Registers": own.registers,
                "Spills": format_bytes(own.spilled_bytes),
            }
            lines += [*(f"{name:<21}{value}" for name, value in rows.items()), ""]
        return lines


def inspect_gpu_kernel(request: GpuKernelRequest) -> Inspection:
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = "tf32" if request.dtype == "tfloat32" else "ieee"
    try:
        with launch.record_launches(request.card) as launches:
            request.launch()
    finally:
        settings.fp32_precision = before
    return Inspection(
        request.card, [(own.tile, compile_launch(own, request.card)) for own in launches]
    )
