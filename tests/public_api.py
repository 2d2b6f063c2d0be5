"""The public names, their signatures and the commands' flags, read from the code."""

import ast
import inspect
import re
from concurrent.futures import Future

import typer

import blockwright as bw
from blockwright.cli.app import app
from blockwright.cpu.fused.custom import KernelTensor
from blockwright.exporter.exporting import ExportReport
from blockwright.program.graph import Type
from blockwright.prune.report import LayerReport, SparsityReport
from blockwright.runtime.counters import Counters
from blockwright.runtime.plan import Timed
from blockwright.runtime.profile import Profile
from blockwright.runtime.state import State
from blockwright.tasks.classifiers import ImageClassifier, TextClassifier
from blockwright.tasks.embedding import Embedder
from blockwright.tasks.generator import Generation, Generator
from blockwright.tasks.image_embedding import ImageEmbedder
from blockwright.tasks.question_answering import QuestionAnswerer
from blockwright.tasks.speech import Transcriber
from blockwright.tasks.token_classification import EntityRecognizer
from blockwright.workflows.optimizing.report import Candidate, Cascade, OptimizeReport, Quality

RETURNED = {
    "bw.pipeline(...): Embedder": Embedder,
    "bw.pipeline(...): TextClassifier": TextClassifier,
    "bw.pipeline(...): EntityRecognizer": EntityRecognizer,
    "bw.pipeline(...): QuestionAnswerer": QuestionAnswerer,
    "bw.pipeline(...): ImageClassifier": ImageClassifier,
    "bw.pipeline(...): ImageEmbedder": ImageEmbedder,
    "bw.pipeline(...): Generator": Generator,
    "bw.pipeline(...): Transcriber": Transcriber,
    "generator.generate(...)": Generation,
    "program.new_state(...)": State,
    "A tensor in a generated kernel": KernelTensor,
    "bw.optimize(...)": OptimizeReport,
    "bw.optimize(...).candidates[i]": Candidate,
    "bw.optimize(...).candidates[i].cascade": Cascade,
    "bw.optimize(...).quality": Quality,
    "bw.export(...)": ExportReport,
    "bw.sparsity_report(...)": SparsityReport,
    "bw.sparsity_report(...).layers[i]": LayerReport,
    "program.counters": Counters,
    "program.inputs[name], program.outputs[name]": Type,
    "program.profile(...)": Profile,
    "program.profile(...).kernels[i]": Timed,
}
_NOT_CONSTRUCTED_BY_USERS = (
    bw.FormatError,
    bw.Mask,
    bw.runtime.Program,
    bw.runtime.ProgramFuture,
    bw.quant.Statistics,
    *RETURNED.values(),
)
_PYTORCH_METHODS = {"extra_repr", "add_param_group", "get_extra_state", "set_extra_state"}
_INTERNAL_BUFFERS = {"slopes", "classes"}


def signature(function):
    """As text, without annotations. It is empty for what users do not call."""
    if not callable(function) or function in _NOT_CONSTRUCTED_BY_USERS:
        return ""
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    text = str(full.replace(parameters=bare, return_annotation=full.empty))
    return re.sub(r"<(?:function (\w+) at \w+|class '[\w.]*\.(\w+)')>", r"\1\2", text)


def our_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("blockwright")]


def _assigned_attributes(cls):
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _wraps_a_future_method(cls, name):
    """Python's own documentation describes these."""
    return inspect.unwrap(getattr(cls, name, None)) is getattr(Future, name, NotImplemented)


def members(cls):
    """Each public member's signature, which is empty for an attribute."""
    names = {
        name
        for base in our_bases(cls)
        for name in (*vars(base), *inspect.get_annotations(base), *_assigned_attributes(base))
    }
    # The rest of `Type` serves the passes.
    names = {"dtype", "shape"} if cls is Type else names - _PYTORCH_METHODS - _INTERNAL_BUFFERS
    return {
        name: signature(getattr(cls, name, None))
        for name in sorted(names)
        if not name.startswith(("_", "on_")) and not _wraps_a_future_method(cls, name)
    }


def namespaces(module=bw, title="bw"):
    """Each public module's title, with its functions and classes by name."""
    found = {name: getattr(module, name) for name in module.__all__}
    yield title, {name: thing for name, thing in found.items() if not inspect.ismodule(thing)}
    for name, thing in found.items():
        if inspect.ismodule(thing):
            yield from namespaces(thing, f"{title}.{name}")


def commands(command=None, words="blockwright"):
    """Each command's words, with the command. A group counts only if it has flags."""
    command = command or typer.main.get_command(app)
    if command.params:
        yield words, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{words} {name}")


def spelling(parameter):
    if parameter.opts[0].startswith("-"):
        return "/".join((*parameter.opts, *parameter.secondary_opts))
    return parameter.name.upper()
