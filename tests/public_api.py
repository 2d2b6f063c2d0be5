"""The API reference, made from the code. `python tests/public_api.py` writes docs/api.md."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import typer

import blockwright as bw
from blockwright.cli.app import app
from blockwright.exporter.exporting import ExportReport
from blockwright.program.graph import Type
from blockwright.prune.report import LayerReport, SparsityReport
from blockwright.runtime.counters import Counters
from blockwright.runtime.plan import Timed
from blockwright.runtime.profile import Profile

PAGE = Path(__file__).parents[1] / "docs/api.md"
_INTRODUCTION = """# API reference

These names and flags are public: a program that uses them keeps working in later releases. Anything
else may change, even if it can be imported. The other pages explain them, as do `help(name)` and
`--help`. Methods that PyTorch's own classes define are left out.

`python tests/public_api.py` writes this page from the code, and a test fails when the two differ.
"""
_PYTORCHS = {"extra_repr", "add_param_group", "get_extra_state", "set_extra_state"}
_MADE_FOR_YOU = bw.Mask, bw.runtime.Program, bw.runtime.ProgramFuture, bw.quant.Statistics
_RETURNED = {
    "bw.export(...)": ExportReport,
    "bw.sparsity_report(...)": SparsityReport,
    "bw.sparsity_report(...).layers[i]": LayerReport,
    "program.counters": Counters,
    "program.inputs[name], program.outputs[name]": Type,
    "program.profile(...)": Profile,
    "program.profile(...).kernels[i]": Timed,
}
_INTERNAL_BUFFERS = {"slopes", "classes"}
_FOR_THE_PASSES = {"bound", "dims", "nbytes", "rank", "with_shape"}


def _signature(own):
    if not callable(own) or own in _MADE_FOR_YOU or own is bw.FormatError:
        return ""
    signature = inspect.signature(own)
    kept = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    return re.sub(r"<(?:function (\w+) at \w+|class '[\w.]*\.(\w+)')>", r"\1\2", text)


def _assigned(kind):
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _members(kind):
    ours = [own for own in kind.__mro__ if own.__module__.startswith("blockwright")]
    names = {name for own in ours for name in (*vars(own), *inspect.get_annotations(own))}
    names |= {name for own in ours for name in _assigned(own)}
    names -= _PYTORCHS | (_FOR_THE_PASSES if kind is Type else _INTERNAL_BUFFERS)
    members = {
        f".{name}": _signature(getattr(kind, name, None))
        for name in sorted(names)
        if not name.startswith(("_", "on_"))
    }
    attributes = "  ".join(name for name, signature in members.items() if not signature)
    yield from textwrap.wrap(attributes, 100, initial_indent="    ", subsequent_indent="    ")
    yield from (f"    {name}{signature}" for name, signature in members.items() if signature)


def _sections(module, title):
    found, lines = {name: getattr(module, name) for name in module.__all__}, []
    for name, own in found.items():
        if not inspect.ismodule(own):
            lines += [name + _signature(own), *(_members(own) if inspect.isclass(own) else ())]
    yield f"## `{title}`\n\n```\n" + "\n".join(lines) + "\n```\n"
    for name, own in found.items():
        if inspect.ismodule(own):
            yield from _sections(own, f"{title}.{name}")


def _commands(command, words):
    if hasattr(command, "commands"):
        if command.params:
            yield " ".join((words, *(own.opts[0] for own in command.params)))
        for name, own in command.commands.items():
            yield from _commands(own, f"{words} {name}")
        return
    parts = [
        "/".join((*own.opts, *own.secondary_opts)) if own.opts[0][0] == "-" else own.name.upper()
        for own in command.params
    ]
    yield " ".join((words, *parts))


def page():
    commands = "\n".join(_commands(typer.main.get_command(app), "blockwright"))
    returned = "\n".join(line for of, kind in _RETURNED.items() for line in (of, *_members(kind)))
    last = {"What calls return": returned, "Commands": commands}
    closing = (f"## {title}\n\n```\n{text}\n```\n" for title, text in last.items())
    return "\n".join([_INTRODUCTION, *_sections(bw, "bw"), *closing])


if __name__ == "__main__":
    PAGE.write_text(page())
