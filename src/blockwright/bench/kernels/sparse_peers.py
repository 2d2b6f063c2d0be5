"""Other libraries' sparse products, each in every form that might be its fastest."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from blockwright.bench.kernels import mkl
from blockwright.bench.sampling import Call
from blockwright.layout import Layout


def missing_peers() -> list[str]:
    """The peers that are not installed."""
    if find_spec("scipy") is None:
        return ["SciPy", "oneMKL"]
    return [] if mkl.library() else ["oneMKL"]


class SparsePeers:
    """One weight in each library's formats. Converting it, and transposing x, is never timed."""

    def __init__(self, layout: Layout, values: Tensor) -> None:
        is_square = layout.block[0] == layout.block[1]
        is_whole = all(
            side % step == 0 for side, step in zip(layout.shape, layout.block, strict=True)
        )
        self._torch, self._scipy = {}, []
        with warnings.catch_warnings(action="ignore"):
            csr = layout.unpack(values).to_sparse_csr()
            self._torch["torch CSR"] = _with_32_bit_indices(csr)
            # On the CPU, torch and oneMKL take only square blocks.
            if is_square and is_whole:
                self._torch["torch BSR"] = _with_32_bit_indices(layout.to_torch_bsr(values))
        if "SciPy" not in missing_peers():
            from scipy.sparse import csr_array

            parts = csr.values(), csr.col_indices().int(), csr.crow_indices().int()
            self._scipy = [csr_array(tuple(part.numpy() for part in parts), shape=layout.shape)]
            if is_whole:
                self._scipy.append(layout.to_scipy_bsr(values.numpy()))

    def list_forms(self, x: Tensor) -> Iterator[tuple[str, Callable[[], Call]]]:
        """Pairs of a peer's name and a function that prepares one form of its product.

        The call that it returns gives x @ W.T, or its transpose.
        """
        columns = x.T.contiguous()
        operands = [x[0], columns] if len(x) == 1 else [columns, x.T]
        for name, matrix in self._torch.items():
            for operand in operands:
                yield name, _needs_no_preparing(torch.matmul, matrix, operand)
        for matrix in self._scipy:
            yield "SciPy", _needs_no_preparing(matrix.__matmul__, operands[0].numpy())
            library = mkl.library()
            if library and (matrix.format == "csr" or len(set(matrix.blocksize)) == 1):
                for transposed in (False,) if len(x) == 1 else (True, False):
                    arguments = library, matrix, x.numpy(), torch.get_num_threads(), transposed
                    yield "oneMKL", partial(mkl.prepare_product, *arguments)


def _needs_no_preparing(function: Callable[..., object], *arguments: object) -> Callable[[], Call]:
    return lambda: lambda: function(*arguments)


def _with_32_bit_indices(matrix: Tensor) -> Tensor:
    """torch would otherwise convert them for oneMKL on every call."""
    parts = matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values().contiguous()
    return torch.sparse_compressed_tensor(*parts, matrix.shape, layout=matrix.layout)
