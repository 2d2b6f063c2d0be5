"""The one place where a program looks up the task that its file names."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockwright.tasks import Task


@cache
def known_tasks() -> Mapping[str, "Task"]:
    """The table of tasks, to check the name that a file stores and to answer by it."""
    from blockwright.tasks import TASKS  # on use, since that package stands above this one

    return TASKS
