"""The kinds of task that a model can have, with no PyTorch. Start with `base.py`.

Each task's file says how it is recognised in a Hugging Face model, how it takes its input, what its
output means, which data files it reads and how its quality is measured. It also has the class that
`bw.pipeline` gives for it. A task runs a `Model` (`model.py`), which is a program (`programs.py`)
or a module that is being pruned. So one `Dataset` (`datasets.py`) serves `evaluate`, `prune` and
`bench model`, with the arithmetic in `measures.py` and the intervals in `scores.py`. `files/` runs
a program over a user's file.

A new task is a subclass of `Task` in a new file, and a line in `TASKS`.
"""

from collections.abc import Callable, Collection
from typing import Any

from blockwright.tasks import (
    classification,
    embedding,
    image_embedding,
    language_model,
    multi_label,
    other,
    question_answering,
    regression,
    retrieval,
    speech,
    text_to_text,
    token_classification,
)
from blockwright.tasks.base import Task
from blockwright.tasks.measures import Measure

__all__ = ["EMBEDDING", "OTHER", "TASKS", "Task", "measures_by_name", "recognise_task"]

OTHER = other.OtherTask()
EMBEDDING = embedding.EmbeddingTask()

TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        multi_label.MultiLabelTask(),
        regression.RegressionTask(),
        classification.ClassificationTask(),
        token_classification.TokenClassificationTask(),
        question_answering.QuestionAnsweringTask(),
        speech.SpeechTask(),
        text_to_text.TextToTextTask(),
        language_model.LanguageModelTask(),
        image_embedding.ImageEmbeddingTask(),
        EMBEDDING,
        OTHER,
    )
}
"""By the name that a `.bwx` file stores. A model has the first task that recognises it."""


def recognise_task(
    architecture: str, config: Any, read_table: Callable[[str], Collection[str]] = lambda name: ()
) -> Task | None:
    """By its class's name and its config. `read_table` reads an `architecture_table`."""
    for task in TASKS.values():
        listed = read_table(task.architecture_table) if task.architecture_table else ()
        has_head = architecture.endswith(task.text_heads + task.image_heads)
        if (has_head or architecture in listed) and task.matches_config(config):
            return task
    return None


def measures_by_name() -> dict[str, Measure]:
    """For reports, which store only a measure's name."""
    listed = [(*task.quality, *task.agreement, task.demo_agreement) for task in TASKS.values()]
    measures = (measure for row in [*listed, retrieval.QUALITY] for measure in row)
    return {measure.name: measure for measure in measures if measure is not None}
