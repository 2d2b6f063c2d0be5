"""The exceptions that Blockwright adds to Python's own."""


class FormatError(ValueError):
    """A file is damaged, or is of a kind or version that this release cannot read."""


class CheckFailedError(RuntimeError):
    """The input was fine, but the outcome is not what was asked for."""


class WrongResultError(CheckFailedError):
    """A kernel that was being timed disagrees with the reference."""


class MissingExtraError(ImportError):
    """An optional dependency is needed and is not installed."""
