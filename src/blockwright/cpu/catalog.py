"""Any kernel, for any target, by description: for inspecting it or writing it out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blockwright.core.arguments import as_int
from blockwright.cpu import schedule_file
from blockwright.cpu.attention.arguments import MAX_HEAD_SIZE, AttentionSpec
from blockwright.cpu.attention.launch import backward_kernel
from blockwright.cpu.attention.launch import forward_kernel as attention_kernel
from blockwright.cpu.common import checks, dtypes
from blockwright.cpu.dense.arguments import GemmSpec
from blockwright.cpu.dense.launch import dense_kernel
from blockwright.cpu.dense.tiles import streams_b
from blockwright.cpu.sparse.arguments import SparseSpec
from blockwright.cpu.sparse.launch import forward_kernel, input_grad_kernel, sampled_kernel
from blockwright.jit import target as targets
from blockwright.jit.scalars import Scalar, f32
from blockwright.jit.target import Target
from blockwright.layout.geometry import Pair
from blockwright.weights.table import parse_storage

KINDS = ("forward", "input-grad", "sampled", "gemm", "attention", "attention-grad")


def find_target(name: str) -> Target:
    """This CPU for "host", or else the baseline CPU of an instruction set."""
    if name == "host":
        return targets.current()
    if name not in targets.BASELINES:
        raise ValueError(
            f"a target must be one of host, {', '.join(targets.BASELINES)}, got {name!r}"
        )
    return targets.BASELINES[name]


@dataclass(frozen=True)
class KernelRequest:
    """`block` and `rows` choose a sparse kernel, and `shape`, (m, n, k, op), a dense one.

    `head_dim` and `rows` choose an attention kernel. `schedule` is a file that edits the tile.
    """

    kind: str
    target: Target
    dtype: str = "float32"
    activation: str | None = None
    storage: str | None = None
    gated: bool = False
    block: Pair = (16, 1)
    rows: int = 64
    shape: tuple[int, int, int, str] = (64, 4096, 4096, "NT")
    schedule: Path | None = None
    head_dim: int = 64

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"a kernel must be one of {', '.join(KINDS)}, got {self.kind!r}")
        checks.check_activation(self.activation)
        if self.kind != "forward" and (self.activation or self.storage):
            raise ValueError(f"only forward has an activation or a storage type, not {self.kind}")
        if self.gated and (self.kind not in KINDS[:3] or self.storage):
            raise ValueError("only sparse products with no storage type of their own have gates")
        if self.storage and self.scalar is not f32:
            raise ValueError(f"a storage type goes with float32 activations, not {self.dtype}")

    @property
    def scalar(self) -> Scalar:
        return dtypes.parse_dtype(self.dtype)

    def kernel(self, *, any_size: bool = False) -> Any:
        """The default kernel, edited by the schedule. `any_size` allows for ragged edges."""
        if self.kind.startswith("attention"):
            kernel = self._attention()
        else:
            kernel = self._dense() if self.kind == "gemm" else self._sparse(any_size)
        if self.schedule is None:
            return kernel
        return replace(kernel, tile=schedule_file.apply_schedule(kernel.tile, self.schedule))

    def _attention(self) -> Any:
        head_size = as_int(self.head_dim, "the head size", 1, MAX_HEAD_SIZE)
        spec = AttentionSpec(self.scalar, head_size, head_size)
        if self.kind == "attention":
            return attention_kernel(spec, self.target, self.rows, self.rows)
        return backward_kernel(spec, self.target, self.rows)

    def _dense(self) -> Any:
        m, n, _, op = self.shape
        swapped = streams_b(m, n)
        transposed = (op[1] == "N", op[0] == "N") if swapped else (op[0] == "T", op[1] == "T")
        spec = GemmSpec(self.scalar, self.scalar, self.scalar, *transposed, swapped)
        return dense_kernel(spec, m if swapped else n, self.target)

    def _sparse(self, any_size: bool) -> Any:
        stored = dtypes.narrow_scalar_of(parse_storage(self.storage or "float32", "the storage"))
        ragged_outs, ragged_ins = (any_size and side > 1 for side in self.block)
        spec = SparseSpec(
            self.scalar, *self.block, self.gated, False, ragged_outs, ragged_ins, stored
        )
        if self.kind == "forward":
            return forward_kernel(self.target, spec, self.activation, self.rows)
        if self.kind == "input-grad":
            return input_grad_kernel(self.target, spec, self.rows)
        return sampled_kernel(self.target, spec)
