"""The kinds of task that a model can have, with no PyTorch. Start with `base.py`.

Each task's file says how it is recognised in a Hugging Face model, how it takes text, what its
output means, which labels its data has and how its quality is measured. The arithmetic of those
measures is in `measures.py`, and `files/` runs a program over a user's file.

A new task is a subclass of `Task` in a new file, and a line in `TASKS`.
"""

from blockwright.tasks import (
    base,
    classification,
    embedding,
    language_model,
    multi_label,
    regression,
    token_classification,
)
from blockwright.tasks.base import Task
from blockwright.tasks.measures import Measure

__all__ = ["EMBEDDING", "OTHER", "TASKS", "Task", "measures_by_name"]

OTHER = base.OtherTask()
EMBEDDING = embedding.EmbeddingTask()

TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        multi_label.MultiLabelTask(),
        regression.RegressionTask(),
        classification.ClassificationTask(),
        token_classification.TokenClassificationTask(),
        language_model.LanguageModelTask(),
        EMBEDDING,
        OTHER,
    )
}
"""By the name that a `.bwx` file stores. A model has the first task that recognises it."""


def measures_by_name() -> dict[str, Measure]:
    """For reports, which store only a measure's name."""
    return {
        measure.name: measure
        for task in TASKS.values()
        for measure in (task.quality, *task.agreement, task.demo_agreement)
        if measure is not None
    }
