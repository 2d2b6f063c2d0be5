"""Finding every innermost loop in a kernel's assembly."""

from blockwright.jit.listing import _LABEL, LoopListing


def innermost_loops(text):
    """The runs of instructions that end by jumping back to their own start."""
    loops, label, body = [], None, []
    for line in map(str.strip, text.splitlines()):
        if match := _LABEL.match(line):
            label, body = match[1], []
        elif line and not line.startswith((".", "#", "//")):
            body.append(line)
            if label is not None and line.split()[-1] == label:
                loops.append(LoopListing(tuple(body)))
    return loops
