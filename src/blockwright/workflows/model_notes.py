"""What a Hugging Face model's settings say of it, in the form that a `.bwx` file stores."""

from typing import Any

from blockwright.nn.hf.loading import ModelLoader, label_names
from blockwright.program.notes import SCORE_ACTIVATIONS, Notes
from blockwright.tasks import Task
from blockwright.workflows.sentence_setup import SentenceSetup, find_torch_module


def find_score_activation(config: Any, setup: SentenceSetup) -> str:
    """As a cross-encoder saved it in any of its three places, or else as a pipeline chooses."""
    path = (
        setup.score_activation
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not path:
        return "sigmoid" if config.num_labels == 1 and config.problem_type != "regression" else ""
    name = found.__name__.lower() if (found := find_torch_module(path)) else None
    if name not in ("identity", *SCORE_ACTIVATIONS):
        raise ValueError(f"the model's activation_fn, {path}, is not supported")
    return str(name).removeprefix("identity")


def make_notes(loader: ModelLoader, task: Task, config: Any, setup: SentenceSetup) -> Notes:
    """Without the score's activation, which pruning neither needs nor may refuse."""
    return Notes(
        loader.folder.resolve().name if loader.folder else loader.name,
        task.name,
        label_names(config) if task.has_label_names else (),
        commit=loader.commit or "",
        prompts=setup.prompts,
        prompt_name=setup.prompt_name,
        similarity=setup.similarity,
        pools_prompt=setup.head.includes_prompt,
    )
