"""Every name, signature and flag that a release listed as public is still there.

At a release, run this file with `tests` on the path, and store what it prints beside the others.
"""

import ast
import inspect
from pathlib import Path

import public_api


def _released():
    """Each as (its namespace, class or command; its spelling)."""
    for path in Path(__file__).parent.glob("release_*_api.tsv"):
        yield from (line.split("\t") for line in path.read_text("utf-8").splitlines())
    section = owner = ""
    for line in Path(__file__).with_name("release_1_api.txt").read_text().splitlines():
        if line.startswith("## "):
            section = line[3:].strip("`")
        elif section == "Commands":
            command = " ".join(word for word in line.split() if word.islower() and word[0] != "-")
            yield from ((command, word) for word in line.removeprefix(command).split())
        elif line.startswith(" "):
            yield from ((owner, member) for member in line.strip().split("  "))
        elif section == "What calls return":
            owner = line
        else:
            owner = f"{section}.{line.partition('(')[0]}"
            yield section, line


def _current():
    classes = dict(public_api.RETURNED)
    for title, things in public_api.namespaces():
        for name, thing in things.items():
            yield title, name + public_api.signature(thing)
            if inspect.isclass(thing):
                classes[f"{title}.{name}"] = thing
    for owner, cls in classes.items():
        for member, signature in public_api.members(cls).items():
            yield owner, f".{member}{signature}"
    for words, command in public_api.commands():
        yield from ((words, public_api.spelling(parameter)) for parameter in command.params)


def _promises(owner, spelling):
    """What a caller may rely on: the name, and each parameter's place, name and default."""
    name, bracket, rest = spelling.partition("(")
    yield owner, name
    if not bracket:
        return
    found = ast.parse(f"def f({rest}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    for place, (parameter, default) in enumerate(zip(found.args, defaults, strict=True)):
        yield owner, name, place, parameter.arg, default and ast.unparse(default)
    for parameter, default in zip(found.kwonlyargs, found.kw_defaults, strict=True):
        yield owner, name, "keyword", parameter.arg, default and ast.unparse(default)
    yield owner, name, "required", [*defaults, *found.kw_defaults].count(None)
    yield from ((owner, name, star) for star in ("vararg", "kwarg") if getattr(found, star))


def test_nothing_that_was_released_is_gone_or_changed():
    """Optional parameters may be added."""
    released, current = (
        {promise for entry in entries for promise in _promises(*entry)}
        for entries in (_released(), _current())
    )
    assert len(released) > 1000
    assert released - current == set()


if __name__ == "__main__":
    print(*map("\t".join, _current()), sep="\n")
