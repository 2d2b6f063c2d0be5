"""A kernel as an object file and a C header, which need neither Python nor any library."""

import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from blockwright.core.files import atomic_path
from blockwright.cpu.catalog import KernelRequest
from blockwright.cpu.common.launch import lay_out_scratch
from blockwright.cpu.dense import tiles
from blockwright.cpu.dense.arguments import DenseAreas, DenseOperands, DensePlan
from blockwright.cpu.dense.gemv import Gemv
from blockwright.cpu.sparse.arguments import Extents, SparseAreas, SparseOperands, SparsePlan
from blockwright.cpu.sparse.matvec import Matvec
from blockwright.jit import compiler
from blockwright.jit.call import NamedAddress, runtime_arguments
from blockwright.jit.kernel import generate
from blockwright.jit.scalars import bf16, f16, f32, f64, q8

_C_TYPES = {f32: "float", f64: "double", f16: "uint16_t", bf16: "uint16_t", q8: "int8_t"}
_STRIPS_PER_TASK = 8
_TILES_PER_PANEL = 8
_MANY_ROWS = 1 << 14
# The keywords of C and C++, and the functions that every program has or the headers use.
_TAKEN_NAMES = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|co_await|"
    "co_return|co_yield|compl|concept|const|consteval|constexpr|constinit|continue|decltype|"
    "default|delete|do|double|else|enum|explicit|export|extern|false|float|for|friend|goto|if|"
    "inline|int|long|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|"
    "protected|public|register|requires|restrict|return|short|signed|sizeof|static|static_assert|"
    "struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|"
    "union|unsigned|using|virtual|void|volatile|while|xor|xor_eq|"
    "(const|dynamic|reinterpret|static)_cast|main|memcpy"
)


def _initialisers(*records: Any) -> str:
    """The kernel's arguments in C, from records of C expressions and plain numbers."""
    lines = []
    for record in records:
        for argument, expression in zip(runtime_arguments(record.__class__), record, strict=True):
            is_pointer = isinstance(argument, NamedAddress) and isinstance(expression, str)
            cast = "(int64_t)(intptr_t)" * is_pointer
            lines.append(f"            {cast}{expression}, /* {argument.name} */")
    return "\n".join(lines)


def _dense_fields(request: KernelRequest, kernel: Any) -> dict[str, object]:
    (m, n, k, op), spec = request.shape, kernel.spec
    swapped = spec.result_transposed
    (x, rows), (w, cols) = (("b", "n"), ("a", "m")) if swapped else (("a", "m"), ("b", "n"))
    width = m if swapped else n
    problem = tiles.DenseProblem(1, _MANY_ROWS, width, k, spec.real.size, spec.x_transposed, 1)
    blocking = tiles.dense_blocking(problem, kernel.tile)
    offsets, _, scratch_bytes = lay_out_scratch(kernel.scratch(blocking), spec.real, 1)
    steps = "task_rows", str(blocking.task_cols), str(blocking.depth_step)
    plan = DensePlan(rows, cols, *steps, f"ld{x}", f"ld{w}", "ldc", "0", "item")
    operands = DenseOperands("scratch", x, w, "c", 0, 0, "factors[0]", "factors[1]")
    a_shape, b_shape = "mk" if op[0] == "N" else "km", "kn" if op[1] == "N" else "nk"
    return {
        "element": _C_TYPES[spec.x_type],
        "a_rows": a_shape[0],
        "a_cols": a_shape[1],
        "b_rows": b_shape[0],
        "b_cols": b_shape[1],
        "rows": rows,
        "cols": cols,
        "task_rows": blocking.task_rows,
        "task_cols": blocking.task_cols,
        "scratch_bytes": scratch_bytes,
        "limit": f"{cols} must be 1" if isinstance(kernel, Gemv) else "Any sizes work",
        "refused": f" || {cols} > 1" if isinstance(kernel, Gemv) else "",
        "arguments": _initialisers(plan, DenseAreas(*offsets), operands),
    }


def _sparse_fields(request: KernelRequest, kernel: Any) -> dict[str, object]:
    spec = kernel.spec
    tile_rows = 1 if isinstance(kernel, Matvec) else kernel.tile.height
    panel_rows = 1 if isinstance(kernel, Matvec) else _TILES_PER_PANEL * tile_rows
    # With a single span, each area of scratch is a straight line in the number of block columns.
    fixed, with_one_col = (
        kernel.scratch(Extents(panel_rows, cols * spec.cols, 1, _STRIPS_PER_TASK, cols))
        for cols in (0, 1)
    )
    growth = [size - base for size, base in zip(with_one_col, fixed, strict=True)]
    # A distance of 1 between two spans' bounds makes row_starts itself the table of bounds.
    tables = "block_cols", "span", "row_starts", "tasks"
    plan = SparsePlan("ins", "outs", "1", "panel_rows", "ldx", "ldy", "0", *tables)
    has_scales = spec.stored is q8
    scales = "scales" if has_scales else "0"
    operands = SparseOperands("scratch", "x", "values", "y", "bias", "0", scales, "0")
    offsets = SparseAreas(*(f"offsets[{i}]" for i in range(len(fixed))))
    return {
        "element": _C_TYPES[spec.dtype],
        "stored": _C_TYPES[spec.stored],
        "storage": request.storage or request.dtype,
        "activation": request.activation or "",
        "block_rows": spec.rows,
        "block_cols": spec.cols,
        "scales_parameter": " const float *scales," * has_scales,
        "scales_note": "\n * scales is [outs], and multiplies each output's weights." * has_scales,
        "scales_missing": " || !scales" * has_scales,
        "fixed_bytes": ", ".join(str(size * spec.real.size) for size in fixed),
        "growth_bytes": ", ".join(str(size * spec.real.size) for size in growth),
        "areas": len(fixed),
        "tile_rows": tile_rows,
        "panel_rows": panel_rows,
        "task_strips": _STRIPS_PER_TASK,
        "arguments": _initialisers(plan, offsets, operands),
    }


def write(request: KernelRequest, stem: Path) -> tuple[Path, Path]:
    """Write `stem`.o and `stem`.h, whose function is named after the stem."""
    stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", stem.name) or _TAKEN_NAMES.fullmatch(
        stem.name
    ):
        raise ValueError(f"the output's name becomes a C function's, which {stem.name!r} cannot be")
    if request.kind not in ("forward", "gemm") or request.gated:
        raise ValueError("the kernels with a C interface are gemm, and forward without gates")
    kernel, target = request.kernel(any_size=True), request.target
    fields = (_dense_fields if request.kind == "gemm" else _sparse_fields)(request, kernel)
    template = Template((resources.files(__package__) / f"{request.kind}.h.in").read_text())
    names = {"name": stem.name, "NAME": stem.name.upper(), "kernel": kernel.name}
    header = template.substitute(fields | names, needs=target.description, dtype=request.dtype)
    machine_code = compiler.to_object(generate(kernel, target, f"{stem.name}_kernel"), target)
    paths = stem.with_suffix(".o"), stem.with_suffix(".h")
    # Neither replaces an old file unless both could be written.
    with atomic_path(paths[0]) as object_file, atomic_path(paths[1]) as header_file:
        object_file.write_bytes(machine_code)
        header_file.write_text(header)
    return paths
