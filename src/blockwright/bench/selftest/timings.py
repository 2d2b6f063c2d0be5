"""The self-test's benchmarks. Each yields lists of measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from blockwright.bench.gpu_timing import dtype_name
from blockwright.bench.kernel_sampling import Measurement
from blockwright.bench.kernels import gpu_benchmarks
from blockwright.bench.kernels.attention import AttentionSetup
from blockwright.bench.kernels.gemm import GemmShape
from blockwright.bench.kernels.linear import LinearGrid

_ROUNDS = 5

Steps = Iterator[list[Measurement]]


def linear(like: Tensor, block: Sequence[int], rows: int, size: int) -> Steps:
    grid = LinearGrid([(block[0], block[1])], [(size, size)], [0.1], [rows])
    return gpu_benchmarks.measure_linear(grid, like, _ROUNDS)


def attention(like: Tensor, length: int, head_dim: int) -> Steps:
    # On the CPU, FlexAttention needs a C++ compiler and has no backward pass.
    sizes = (4, 16, length, head_dim, 128) if like.is_cuda else (1, 4, length, head_dim, 64)
    setup = AttentionSetup(*sizes, dtype_name(like.dtype), like.is_cuda, _ROUNDS)
    for step in gpu_benchmarks.measure_attention(setup, like.device):
        yield [replace(case, name=f"head {head_dim}, {case.name}") for case in step]


def dense(like: Tensor, rows: int, size: int) -> Steps:
    return gpu_benchmarks.measure_gemm([GemmShape(rows, size, size, "NT")], like, _ROUNDS)


def decoding(like: Tensor, keys: int) -> Steps:
    return gpu_benchmarks.measure_decoding(like, keys, _ROUNDS)


def host_time(like: Tensor) -> Steps:
    return gpu_benchmarks.measure_host_time(like, _ROUNDS)
