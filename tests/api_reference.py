"""`python tests/api_reference.py` writes the reference pages, and lists what docstrings lack.

A docstring is Markdown, followed by the sections `Args:`, `Attributes:`, `Returns:` or `Yields:`,
and `Raises:`.
"""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import public_api

DOCS = Path(__file__).parents[1] / "docs"
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?:    .*)?\n)*)", re.M)
_API_INTRODUCTION = """# API reference

These names are public, and so are the [commands and their flags](reference/commands.md): a program
that uses them keeps working in later releases. Anything else may change, even if it can be
imported. Methods that PyTorch's own classes define are left out.

An argument of the wrong type raises `TypeError`, and one with a wrong value `ValueError`. A damaged
or unsupported file raises `bw.FormatError`. A name that needs an extra which is not installed
raises `ImportError`, and says which.

This page is made from the docstrings by `python tests/api_reference.py`.
"""
_COMMANDS_INTRODUCTION = """# Commands

Results go to standard output, and progress to standard error. The exit status is 0 if all is well,
1 if a check failed, and 2 for bad input. Files are written under a temporary name and then renamed,
so an interrupted command never damages an existing one.

This page is made from each command's `--help` by `python tests/api_reference.py`.
"""


def _entries(body):
    pairs = (entry.partition(":") for entry in re.split(r"\n(?=\S)", body))
    return {names: " ".join(text.split()) for names, _, text in pairs}


def _parse(docstring):
    """Its prose, and its sections by title."""
    text = inspect.cleandoc(docstring or "") + "\n"
    sections = {title: textwrap.dedent(body).strip() for title, body in _SECTION.findall(text)}
    return _SECTION.sub("", text).strip(), sections


def _bullets(title, entries):
    rows = (
        "- " + ", ".join(f"`{name}`" for name in names.split(", ")) + f": {text}"
        for names, text in entries.items()
    )
    return [f"**{title}**", "\n".join(rows)] if entries else []


def _names(entries):
    return {name.lstrip("*") for names in entries for name in names.split(", ")}


class ApiPage:
    def __init__(self):
        self.paragraphs, self.gaps = [_API_INTRODUCTION.strip()], []
        self._described_under = {}
        namespaces = list(public_api.namespaces())
        links = (f"[`{title}`](#{title.replace('.', '')})" for title, _ in namespaces)
        self.paragraphs.append(f"Contents: {', '.join(links)}.")
        for title, things in namespaces:
            self.paragraphs.append(f"## `{title}`")
            for name, thing in things.items():
                self._add(f"{title}.{name}", thing)
        self.paragraphs.append("## What calls return")
        for expression, cls in public_api.RETURNED.items():
            self._add(expression, cls)

    @property
    def text(self):
        return "\n\n".join(filter(None, self.paragraphs)) + "\n"

    def _add(self, name, thing):
        self.paragraphs.append(f"### `{name}`")
        if signature := public_api.signature(thing):
            self.paragraphs.append(f"`{name.rpartition('.')[2]}{signature}`")
        if not inspect.isclass(thing):
            return self._describe(name, thing, *_parse(thing.__doc__))
        # A class takes the sections that it lacks from its bases.
        inherited = {}
        for base in reversed(public_api.our_bases(thing)):
            sections = _parse(vars(base).get("__doc__"))[1]
            attributes = "\n".join(part.get("Attributes", "") for part in (inherited, sections))
            inherited |= sections | {"Attributes": attributes.strip()}
        prose = _parse(vars(thing).get("__doc__"))[0]
        if (first := self._described_under.setdefault(tuple(inherited.items()), name)) != name and (
            "Args" in inherited
        ):
            self.paragraphs += [prose, f"Its arguments and members are those of `{first}`."]
            return self.gaps.extend([] if prose else [f"{name}: no docstring"])
        self._describe(name, thing, prose, inherited)
        return self._add_members(name, thing, _entries(inherited["Attributes"]))

    def _add_members(self, name, cls, described):
        members = public_api.members(cls)
        if any("__call__" in vars(base) for base in public_api.our_bases(cls)):
            members = {"__call__": public_api.signature(cls.__call__), **members}
        attributes = {member for member, signature in members.items() if not signature}
        entries = {names: text for names, text in described.items() if _names([names]) & attributes}
        for attribute in sorted(attributes - _names(entries)):
            found = inspect.getattr_static(cls, attribute, None)
            if hasattr(found, "fget") or hasattr(found, "func"):
                entries[attribute] = " ".join((found.__doc__ or "").split())
            if not entries.get(attribute):
                self.gaps.append(f"{name}: the attribute {attribute} is not described")
        self.paragraphs += _bullets("Attributes", entries)
        for member, signature in members.items():
            if signature:
                method = getattr(cls, member)
                self.paragraphs.append(f"#### `{cls.__name__}.{member}{signature}`")
                owner = next(base for base in cls.__mro__ if member in vars(base))
                inherited = (getattr(base, member, None) for base in public_api.our_bases(owner))
                docstring = next(
                    (found.__doc__ for found in inherited if found and found.__doc__), ""
                )
                self._describe(f"{name}.{member}", method, *_parse(docstring))

    def _describe(self, name, thing, prose, sections):
        arguments = _entries(sections["Args"]) if "Args" in sections else {}
        if not prose:
            self.gaps.append(f"{name}: no docstring")
        if public_api.signature(thing):
            signature = inspect.signature(thing)
            if wrong := (set(signature.parameters) - {"self"}) ^ _names(arguments):
                self.gaps.append(f"{name}: Args and the signature differ in {sorted(wrong)}")
            has_result = inspect.isroutine(thing) and signature.return_annotation not in (
                None,
                "None",
            )
            if has_result and not {"Returns", "Yields"} & set(sections):
                self.gaps.append(f"{name}: no Returns")
        self.paragraphs += [prose, *_bullets("Arguments", arguments)]
        for title in ("Returns", "Yields"):
            if title in sections:
                self.paragraphs.append(f"**{title}:** {' '.join(sections[title].split())}")
        if "Raises" in sections:
            self.paragraphs += _bullets("Raises", _entries(sections["Raises"]))


def commands_page():
    paragraphs = [_COMMANDS_INTRODUCTION.strip()]
    for words, command in public_api.commands():
        rows = ["| Argument | Default | Meaning |", "|---|---|---|"]
        for parameter in command.params:
            default = parameter.default
            shown = "required" if parameter.required else f"`{default}`" if default else ""
            shown = parameter.show_default if isinstance(parameter.show_default, str) else shown
            meaning = " ".join((parameter.help or "").split()).replace("|", r"\|")
            rows.append(f"| `{public_api.spelling(parameter)}` | {shown} | {meaning} |")
        paragraphs += [f"## `{words}`", inspect.cleandoc(command.help or ""), "\n".join(rows)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    page = ApiPage()
    print(*page.gaps, sep="\n")
    if "--check" not in sys.argv:
        (DOCS / "api.md").write_text(page.text, encoding="utf-8")
        (DOCS / "reference/commands.md").write_text(commands_page(), encoding="utf-8")
