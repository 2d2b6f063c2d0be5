"""Every name, signature and flag that commit 07480e3 listed as public is still there."""

import inspect
from pathlib import Path

import public_api


def _released():
    """Each as (its namespace, class or command; its spelling)."""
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


def test_nothing_that_was_released_is_gone_or_changed():
    released = set(_released())
    assert len(released) > 600
    assert released - set(_current()) == set()
