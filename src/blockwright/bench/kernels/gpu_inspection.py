"""What a GPU kernel compiles to, for any GPU. It needs no GPU, and runs nothing."""

from dataclasses import dataclass

import torch

from blockwright.bench.gpu_timing import fp32_precision
from blockwright.bench.kernels.gemm import GemmShape
from blockwright.bench.kernels.inspection import KernelInspection
from blockwright.core.integers import round_up
from blockwright.core.units import format_bytes
from blockwright.cpu.catalog import KINDS
from blockwright.gpu import tuned
from blockwright.gpu.attention.tiles import FEW_QUERIES
from blockwright.gpu.common import launch
from blockwright.gpu.compiling import compile_launch
from blockwright.gpu.dense.gemm import DenseProduct
from blockwright.gpu.dense.tiles import MAX_GEMM_ROWS
from blockwright.gpu.sparse.forward import SparseProduct
from blockwright.gpu.sparse.sampled import SampledProduct
from blockwright.layout import masks, patterns
from blockwright.layout.geometry import Pair
from blockwright.layout.mask_table import MIN_BLOCK
from blockwright.ops.attention import on_gpu as attention
from blockwright.ops.attention.on_cpu import AttentionOptions
from blockwright.ops.on_cpu import accumulator_dtype
from blockwright.tuning.choice import RULE
from blockwright.tuning.gpu_info import GpuInfo

_DTYPES = "float32", "tfloat32", "float16", "bfloat16", "float64"


@dataclass(frozen=True)
class GpuKernelRequest:
    kernel: str
    gpu: GpuInfo
    dtype: str = "bfloat16"
    block: Pair = (64, 64)
    rows: int = 4096
    shape: tuple[int, int, int, str] = (64, 4096, 4096, "NT")
    head_dim: int = 64
    gated: bool = False
    activation: str | None = None
    features: int = 0
    """The inputs and outputs of a sparse layer, which by default fill whole tiles."""

    def __post_init__(self) -> None:
        if self.kernel not in KINDS:
            raise ValueError(f"a kernel must be one of {', '.join(KINDS)}, got {self.kernel!r}")
        dtypes = _DTYPES if self.kernel in KINDS[:3] else _DTYPES[:-1]
        if self.dtype not in dtypes:
            raise ValueError(f"the dtype must be one of {', '.join(dtypes)}, got {self.dtype!r}")
        if self.kernel == "gemm" and self.shape[0] > MAX_GEMM_ROWS:
            raise ValueError(
                f"the GPU's gemm takes at most {MAX_GEMM_ROWS} rows, got {self.shape[0]}"
            )

    def _new_tensor(self, *shape: int) -> torch.Tensor:
        dtype = getattr(torch, self.dtype.removeprefix("t"))
        return torch.empty(shape, dtype=dtype, device="meta")

    def launch(self) -> None:
        """Call the real launchers, on tensors that hold nothing."""
        new = self._new_tensor
        if self.kernel == "gemm":
            a, b = GemmShape(*self.shape).make_operands(new)
            DenseProduct(a, b, 1.0, RULE)(a, b)
        elif self.kernel in KINDS[:3]:
            outs, ins = (self.features or round_up(4096, 16 * side) for side in self.block)
            layout = patterns.random((outs, ins), self.block, 0.1, seed=0)
            x, dy = new(self.rows, ins), new(self.rows, outs)
            gate = new(layout.nnz).to(accumulator_dtype(x.dtype)) if self.gated else None
            values = new(layout.nnz, *self.block[::-1]).mT
            if self.kernel == "forward":
                product = SparseProduct(x, values, layout, self.activation, RULE, transposed=False)
                product(x, values, gate, new(outs))
            elif self.kernel == "input-grad":
                SparseProduct(dy, values, layout, None, RULE, transposed=True)(
                    dy, values, gate, None
                )
            else:
                SampledProduct(dy.T, x.T, layout, RULE)(dy.T, x.T, gate)
        else:
            q = new(2, 8, self.rows, self.head_dim)
            keys = new(2, 8, self.rows if self.rows > FEW_QUERIES else 4096, self.head_dim)
            options = AttentionOptions(None, None, None, None, None, 0.0, 0, 0)
            block = self.block[0] if min(self.block) >= MIN_BLOCK else 64
            arguments = q, keys, keys, masks.causal(keys.shape[2], block=block), options
            if self.kernel == "attention":
                attention.forward(*arguments)
            else:
                lse = q.new_empty(q.shape[:3], dtype=torch.float32)
                attention.backward((q, lse, q, lse), *arguments)


def inspect_gpu_kernel(request: GpuKernelRequest) -> KernelInspection:
    gpu = request.gpu
    with (
        fp32_precision(tf32=request.dtype == "tfloat32"),
        tuned.force_choice(RULE),
        launch.record_launches(gpu) as launches,
    ):
        request.launch()
    kernels = [(recorded.tile, compile_launch(recorded, gpu)) for recorded in launches]
    summaries, lines = [], []
    for tile, kernel in kernels:
        figures = {k: v for k, v in kernel._asdict().items() if k not in ("ir", "assembly")}
        summaries.append(
            figures | {"tile": tile._asdict(), "loops": [loop._asdict() for loop in kernel.loops]}
        )
        used, limit = (
            format_bytes(n, binary=True) for n in (kernel.shared_bytes, gpu.shared_bytes)
        )
        rows = {
            "Kernel": f"{kernel.name}, for {gpu.isa}",
            "Tile": "{} x {} x {}, {} warps, {} stages".format(*tile),
            "Matrix instructions": kernel.matrix_instructions,
            "Shared memory": f"{used} of {limit}",
            "Registers": kernel.registers,
            "Spills": format_bytes(kernel.spilled_bytes),
        }
        for number, loop in enumerate(kernel.loops, 1):
            rows[f"A step of loop {number}"] = (
                "{} instructions: {} wgmma, {} pipelined loads of 16 bytes, {} loads of 2 bytes"
            ).format(*loop)
        lines += [*(f"{name:<21}{value}" for name, value in rows.items()), ""]
    summary = {"isa": gpu.isa, "most_shared_bytes": gpu.shared_bytes, "kernels": summaries}
    listings = {
        "schedule": "\n".join(f"{kernel.name}: {tile}" for tile, kernel in kernels),
        "ir": "\n".join(kernel.ir for _, kernel in kernels),
        "assembly": "\n".join(kernel.assembly for _, kernel in kernels),
    }
    fits = all(kernel.shared_bytes <= gpu.shared_bytes for _, kernel in kernels)
    return KernelInspection(summary, lines, listings, None if fits else "shared memory")
