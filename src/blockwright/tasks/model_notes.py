"""What a Hugging Face model's settings say of it, in the form that a `.bwx` file stores."""

from dataclasses import replace
from typing import Any

from blockwright.formats.model_files import ModelFiles
from blockwright.formats.sentence_setup import SentenceSetup
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.tasks.base import Task


def _find_score_activation(config: Any, setup: SentenceSetup) -> str:
    """As a cross-encoder saved it in any of its three places, or else as a pipeline chooses."""
    path = (
        setup.score_activation
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not path:
        return "sigmoid" if config.num_labels == 1 and config.problem_type != "regression" else ""
    name = path.rpartition(".")[2].lower() if path.startswith("torch.") else None
    if name not in ("identity", *SCORE_ACTIVATIONS):
        raise ValueError(f"the model's activation_fn, {path}, is not supported")
    return str(name).removeprefix("identity")


def make_notes(files: ModelFiles, task: Task, config: Any, setup: SentenceSetup) -> Notes:
    """Without the score's activation, which pruning neither needs nor may refuse."""
    return Notes(
        files.short_name,
        task.name,
        tuple(str(config.id2label[i]) for i in range(config.num_labels * task.has_label_names)),
        commit=files.commit or "",
        prompts=setup.prompts,
        prompt_name=setup.prompt_name,
        similarity=setup.similarity,
        pools_prompt=setup.pooling.includes_prompt,
    )


def add_score_activation(notes: Notes, task: Task, config: Any, setup: SentenceSetup) -> Notes:
    name = _find_score_activation(config, setup) if task.has_score else ""
    return replace(notes, score_activation=name)
