"""A model that `blockwright prune` takes. Its data is read before its weights are."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import transformers

from blockwright.formats.sentence_setup import read_sentence_setup
from blockwright.nn.hf.loading import ModelLoader, architecture_of, find_task
from blockwright.prune.oneshot import prunable_layers
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.model_notes import make_notes
from blockwright.workflows.image_model import ImageModel, read_preprocessing
from blockwright.workflows.text_model import (
    TextModel,
    find_text_task,
    load_text_model,
    unsupported_error,
)

_NEEDED = "a classifier, an embedder, a token classifier, a reader or a causal language model"


class PrunableModel:
    def __init__(self, loader: ModelLoader) -> None:
        self.loader, self.setup = loader, read_sentence_setup(loader)
        self.config = config = loader.load_config()
        task, steps = find_text_task(config, self.setup), None
        if task is None:
            task = find_task(architecture_of(config), config)
            if task is None or not task.image_auto_class:
                raise unsupported_error(loader, config, _NEEDED)
            try:
                steps = read_preprocessing(loader, config)
            except ValueError as error:
                raise ValueError(
                    f"model {loader.name!r} cannot be given pictures: {error}"
                ) from None
        self.task = task
        self._notes = replace(make_notes(loader, task, config, self.setup), preprocessing=steps)

    def read_dataset(self, path: Path, options: DataOptions) -> Dataset:
        return self.task.read_dataset(path, self._notes, options)

    def load(self, max_length: int | None) -> TextModel | ImageModel:
        model: TextModel | ImageModel
        if (steps := self._notes.preprocessing) is None:
            model = load_text_model(self.loader, max_length)
        elif max_length is not None:
            raise ValueError(f"--max-length is for texts, but {self.loader.name!r} takes pictures")
        else:
            named = getattr(transformers, architecture_of(self.config), None)
            module = self.loader.load_dense(
                named or getattr(transformers, str(self.task.image_auto_class))
            )
            model = ImageModel(self.loader, module, self.task, self._notes, steps)
        prunable_layers(model.module, convolutions=prunes_convolutions(model))
        return model


def prunes_convolutions(model: TextModel | ImageModel) -> bool:
    """Only those of an image model that has no linear layers to prune, as a ResNet has none."""
    with suppress(ValueError):
        return isinstance(model, ImageModel) and not prunable_layers(model.module)
    return True
