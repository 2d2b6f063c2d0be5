"""The exceptions that Blockwright adds to Python's own."""


class FormatError(ValueError):
    """A file is damaged, or is of a kind or version that this release cannot read.

    It is a `ValueError`. Its message says what is wrong, and where in the file.
    """


class CheckFailedError(RuntimeError):
    """The input was fine, but the outcome is not what was asked for."""


class WrongResultError(CheckFailedError):
    """A kernel that was being timed disagrees with the reference."""


class MissingExtraError(ImportError):
    """An optional dependency is needed, and is not installed in a version that will do."""


class LayerError(ValueError):
    """A layer of a program cannot compute on what it was given, such as an id out of range.

    It is a `ValueError`. The program can still be called after it.

    Args:
        layer, cause: As the attributes.

    Attributes:
        layer: The name of the layer that failed.
        cause: What was wrong with its input.
    """

    def __init__(self, layer: str, cause: str) -> None:
        super().__init__(layer, cause)
        self.layer, self.cause = layer, cause

    def __str__(self) -> str:
        return f"layer {self.layer!r} failed: {self.cause}"
