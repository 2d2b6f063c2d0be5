"""Where each sequence of a batch lies, when their tokens are stored end to end with no padding."""

from typing import Generic, NamedTuple

from blockwright.jit.call import Field


class SequenceRecord(NamedTuple, Generic[Field]):
    first: Field
    real: Field
    """The tokens that others attend to, and that are pooled. There is at least one."""
    computed: Field
    """The tokens that it computes: the real ones, and then any padding that is wanted.

    It is zero for a sequence that only repeats another to fill out the batch.
    """
