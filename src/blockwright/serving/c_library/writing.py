"""Writing a program's object file, its header and an example."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from blockwright.core.files import atomic_path
from blockwright.jit import compiler, native_pool
from blockwright.jit.kernel import generate
from blockwright.jit.streams import RunStream
from blockwright.jit.target import Target
from blockwright.program import file
from blockwright.program.definition import Definition
from blockwright.program.graph import Type
from blockwright.program.notes import MASK
from blockwright.program.operators import Custom
from blockwright.program.unpadding import UnpaddedGraph, unpad
from blockwright.runtime.cascade import warn_of_skipped_stage
from blockwright.runtime.plan import ANY_FAILURE, ROOT
from blockwright.serving.c_library.cpu_check import write_cpu_check
from blockwright.serving.c_library.linking import Base, Linker
from blockwright.serving.c_library.plans import KernelList, ListingMachine, ShapePlans, make_plans
from blockwright.serving.c_library.shapes import read_shapes

_C_TYPES = {"bool": "uint8_t", "float32": "float", "float16": "uint16_t", "bfloat16": "uint16_t"}
_CHECKSUM_WORDS = 1 << 20  # at a time
# The example's lines for each array, which is given with its number.
_MAKING = "    {0.element} *{0.name} = ({0.element} *)calloc(elements[{1}] + 1, sizeof *{0.name});"
_FILLING = "    for (int64_t i = 0; i < elements[{1}]; i++) {0.name}[i] = 1;"
_SHOWING = r"""    printf("{0.name}:");
    for (int64_t i = 0; i < elements[{1}] && i < 8; i++) printf(" %.9g", (double){0.name}[i]);
    printf("\n");"""


class _Parameter(NamedTuple):
    """An input or an output of the library's function."""

    name: str
    element: str
    type: Type


def _make_identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """The prefix keeps them from C's keywords and macros."""
    plain = [prefix + re.sub(r"[^A-Za-z0-9_]", "_", name)[:60] for name in names]
    is_distinct = len(set(plain)) == len(plain)
    return plain if is_distinct else [f"{name}_{number}" for number, name in enumerate(plain)]


def _list_parameters(prefix: str, types: dict[str, Type]) -> list[_Parameter]:
    return [
        _Parameter(name, _C_TYPES.get(given.dtype, f"{given.dtype}_t"), given)
        for name, given in zip(_make_identifiers(prefix, types), types.values(), strict=True)
    ]


def _sum_file(path: Path) -> int:
    """As the header's `checksum`. Any change within one word changes it."""
    total = 0
    with path.open("rb") as opened:
        while data := opened.read(8 * _CHECKSUM_WORDS):
            first = (opened.tell() - len(data)) // 8
            words = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
            odd = 2 * np.arange(first, first + len(words), dtype=np.uint64) + 1
            total += int(((words ^ words >> 32) * odd).sum())
    return total % 2**64


def _define_bytes(symbol: str, data: bytes) -> str:
    data = data or bytes(1)
    escaped = "\\" + data.hex("\\")
    return f'@{symbol} = constant [{len(data)} x i8] c"{escaped}", align 64'


def _compile_object(kernels: KernelList, linker: Linker, symbol: str, target: Target) -> bytes:
    """The kernels have no outside names, so several libraries link into one program."""
    lines, shared, names = list[str](), dict[str, None](), list[str]()
    for (kernel, own_target), number in kernels.numbers.items():
        names.append(f"{kernel.name}_{number}")
        for line in generate(kernel, own_target, names[-1]).splitlines():
            if line.startswith(("target ", "declare ", "!")):
                shared[line] = None
            else:
                lines.append(re.sub("^define ", "define internal ", line))
    addresses = ", ".join(f"ptr @{name}" for name in names)
    lines += [
        f"@{symbol}_kernels = constant [{len(names)} x ptr] [{addresses}]",
        _define_bytes(f"{symbol}_words", np.array(linker.words, "<i8").tobytes()),
        _define_bytes(f"{symbol}_bases", np.array(linker.bases, "<u2").tobytes()),
        _define_bytes(f"{symbol}_constants", bytes(linker.constants)),
    ]
    return compiler.to_object("\n".join([*shared, *lines]), target)


def _write_rows(rows: Iterable[Iterable[object]]) -> str:
    return "\n".join("    {" + ", ".join(map(str, row)) + "}," for row in rows)


class _Interface:
    """The header's parts that follow from the program's signature."""

    def __init__(self, definition: Definition, unpadded: UnpaddedGraph | None) -> None:
        self._definition, self._unpadded = definition, unpadded
        self._size_names = _make_identifiers("n_", definition.ranges)
        self._inputs = _list_parameters("in_", definition.inputs)
        self._arrays = self._inputs + _list_parameters("out_", definition.outputs)

    def _shapes_of(self, shape: ShapePlans) -> list[tuple[int, ...]]:
        return [array.type.bind_sizes(shape.sizes).dims for array in self._arrays]

    def _describe_shape(self, shape: ShapePlans) -> str:
        sizes = zip(self._size_names, map(shape.sizes.get, self._definition.ranges), strict=True)
        lines = [", ".join(f"{name} = {size}" for name, size in sizes) or "always"]
        for array, dims in zip(self._arrays, self._shapes_of(shape), strict=True):
            lines.append(f"    {array.element} {array.name}" + "".join(f"[{n}]" for n in dims))
        return "\n".join(f" *   {line}" for line in lines)

    def list_shape(self, shape: ShapePlans) -> list[object]:
        """The first fields of its row. C has no empty arrays, so the sizes have a spare."""
        sizes = [*map(shape.sizes.get, self._definition.ranges), 0]
        counts = map(math.prod, self._shapes_of(shape))
        names = (self._unpadded.batch, self._unpadded.length) if self._unpadded else ("", "")
        lists = ("{" + ", ".join(map(str, row)) + "}" for row in (sizes, counts))
        return [*lists, *(shape.sizes.get(name, 0) for name in names)]

    def _describe_padding(self) -> dict[str, object]:
        definition, unpadded = self._definition, self._unpadded
        if unpadded is None:
            return {"is_real": 1, "padding_checks": "", "shortest": 1, "per_token": 0, "pads": 0}
        elements = [f"((const {x.element} *)arrays[{n}])" for n, x in enumerate(self._inputs)]
        fills = map(definition.notes.padding.get, definition.input_names)
        checks = [
            f"            for (int64_t n = shape->elements[{n}] / places, i = 0; i < n; i++)\n"
            f"                if ({elements[n]}[place * n + i] != {fill}) return 0;"
            for n, fill in enumerate(fills)
            if fill is not None
        ]
        return {
            "is_real": f"{elements[definition.input_names.index(MASK)]}[place] == 1",
            "padding_checks": "\n".join(checks),
            "shortest": definition.ranges[unpadded.length][0],
            "per_token": int(any(unpadded.is_per_token)),
            "pads": int(unpadded.can_give_padding),
        }

    def describe(self, shapes: Sequence[ShapePlans]) -> dict[str, object]:
        arrays, sizes = self._arrays, self._size_names
        parameters = [f"int64_t {name}" for name in sizes]
        parameters += [f"{'const ' * (x in self._inputs)}{x.element} *{x.name}" for x in arrays]
        numbered = [(array, number) for number, array in enumerate(arrays)]
        given = [str(shapes[0].sizes[name]) for name in self._definition.ranges]
        return self._describe_padding() | {
            "shapes_comment": "\n".join(map(self._describe_shape, shapes)),
            "parameters": ",\n    ".join(parameters),
            "size_count": len(sizes),
            "sizes": ", ".join([*sizes, "0"]),
            "array_count": len(arrays),
            "arrays": ", ".join(array.name for array in arrays),
            "element_bytes": ", ".join(f"sizeof *{array.name}" for array in arrays),
            "making": "\n".join(_MAKING.format(*pair) for pair in numbered),
            "filling": "\n".join(_FILLING.format(*pair) for pair in numbered[: len(self._inputs)]),
            "showing": "\n".join(_SHOWING.format(*pair) for pair in numbered[len(self._inputs) :]),
            "freeing": "\n".join(f"    free({array.name});" for array in arrays),
            "example_arguments": ", ".join([*given, *(array.name for array in arrays)]),
        }


def _link_plans(
    shapes: Sequence[ShapePlans], linker: Linker, interface: _Interface
) -> dict[str, object]:
    """The header's tables of shapes and plans, and the sizes of what a context must hold."""
    shape_rows, plan_rows = [], list[tuple[int, int, int]]()
    for shape in shapes:
        shape_rows.append([*interface.list_shape(shape), len(plan_rows)])
        for tokens, plan in {0: shape.padded, **shape.by_tokens}.items():
            plan_rows.append((tokens, *linker.add(plan, is_unpadded=bool(tokens))))
    plans = [plan for shape in shapes for plan in (shape.padded, *shape.by_tokens.values())]
    return {
        "shape_count": len(shapes),
        "shape_rows": _write_rows(shape_rows),
        "plan_rows": _write_rows(plan_rows),
        "most_tokens": max(max(tokens for tokens, *_ in plan_rows), 1),
        "most_words": max(words for *_, words in plan_rows),
        "workspace_bytes": max(plan.workspace_bytes for plan in plans),
    }


def _check_portable(definition: Definition, target: Target) -> None:
    if "linux" not in target.triple or not (target.is_x86 or target.is_arm):
        raise ValueError("a C library is for Linux on x86-64 or AArch64; give a --target")
    for node in definition.graph.all_nodes():
        if isinstance(node.op, Custom) and not node.op._code.kernel:
            raise ValueError(f"the operator {node.op.operator!r} is Python, and has no kernel")


def write_library(
    path: Path, shape_flags: Sequence[str], folder: Path, target: Target, threads: int
) -> list[Path]:
    """The object, the header and the example. The file's stem begins every C name."""
    definition, kernels = file.read(path), KernelList()
    _check_portable(definition, target)
    warn_of_skipped_stage(definition, "a C library")
    declared, unpadded = read_shapes(shape_flags, definition), unpad(definition)
    (name,) = _make_identifiers("" if re.match("[A-Za-z]", path.stem) else "model_", [path.stem])
    machine = ListingMachine(target, kernels, threads)
    pool = RunStream(), native_pool.PoolWorker(), native_pool.PoolDispatch()
    run_stream, worker, dispatch = (machine.load_kernel(kernel).kernel for kernel in pool)
    shapes = [make_plans(definition, unpadded, sizes, machine) for sizes in declared]
    counts = len(definition.input_names), len(definition.output_names)
    linker, interface = (
        Linker(*counts, path.stat().st_size, dispatch),
        _Interface(definition, unpadded),
    )
    fields = _link_plans(shapes, linker, interface) | interface.describe(shapes)
    fields |= {f"base_{base.name.lower()}": int(base) for base in Base}
    fields |= {f"pool_{key}": word for key, word in native_pool.STATE_LAYOUT.items()}
    fields |= {"name": name, "NAME": name.upper(), "threads": threads, "root": ROOT}
    fields |= {"any_failure": ANY_FAILURE, "run_stream": run_stream - 1, "worker": worker - 1}
    fields |= {"first_kernel": linker.first_kernel, "kernel_count": len(kernels.numbers)}
    fields |= {"file_bytes": path.stat().st_size, "checksum": hex(_sum_file(path))}
    fields |= {"needs": target.description, "cpu_check": write_cpu_check(target, name)}
    fields["architecture"] = "__x86_64__" if target.is_x86 else "__aarch64__"
    # With the digest in its symbols, a header does not link with another's object.
    digest = hashlib.sha256(repr((fields, linker.words, linker.bases)).encode()).hexdigest()
    fields["symbol"] = symbol = f"{name}_{digest[:12]}"
    contents = {f"{name}.o": _compile_object(kernels, linker, symbol, target)}
    for own, template in {f"{name}.h": "library.h.in", "example.c": "example.c.in"}.items():
        text = (resources.files(__package__) / template).read_text()
        contents[own] = Template(text).substitute(fields).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:  # none replaces an old file unless all could be written
        for own, data in contents.items():
            stack.enter_context(atomic_path(folder / own)).write_bytes(data)
    return [folder / own for own in contents]
