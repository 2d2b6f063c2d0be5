"""Image embedding: a vector for each picture, from a vision model with no head."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from blockwright.formats.pictures import Picture
from blockwright.tasks import search_proxy, vectors
from blockwright.tasks.base import Answer, RunOptions, Task
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.model import Model, Outputs
from blockwright.tasks.pipeline import Pipeline, check_pictures

_POOLED_OUTPUTS = "image_embeds", "pooler_output"


def _choose_vector(outputs: Outputs) -> np.ndarray:
    """The model's own pooling, or else the state of its first token, which is the class token."""
    if name := next((name for name in _POOLED_OUTPUTS if name in outputs), None):
        return outputs[name].ravel()
    if (states := next(iter(outputs.values()))).ndim != 2:
        raise ValueError(f"this model has no pooled output, but only {', '.join(outputs)}")
    return np.asarray(states[0])


class ImageEmbedder(vectors.VectorPipeline):
    """An embedder of pictures.

    A picture's vector is the model's `image_embeds` or `pooler_output`. If it has neither, it is
    the last state of the class token.
    """

    def __call__(self, pictures: Any, *, pool: bool = False, batch_size: int | None = None) -> Any:
        """Extract features, as transformers' `image-feature-extraction` pipeline does.

        Args:
            pictures, batch_size: As `encode` takes them.
            pool: Whether to give each picture's vector, and not the model's first output.

        Returns:
            For one picture, nested lists with a first axis of 1. Otherwise, a list of those.
        """
        given = check_pictures(pictures)
        features = [
            [(_choose_vector(outputs) if pool else next(iter(outputs.values()))).tolist()]
            for outputs in self._model.map(given.pictures, batch_size=batch_size)
        ]
        return features[0] if given.is_one else features

    def encode(
        self,
        pictures: Any,
        *,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """Make a vector of each picture.

        Args:
            pictures: As `ImageClassifier` takes them. A folder's come in the order of `files_in`.
            truncate_dim, normalize_embeddings, batch_size: As `Embedder.encode` takes them.

        Returns:
            A float32 array with a row for each picture, or the vector of a single picture.

        Raises:
            FormatError: If a picture is damaged, or has over 80 million pixels. It is named.
        """
        given = check_pictures(pictures)
        rows = list(map(_choose_vector, self._model.map(given.pictures, batch_size=batch_size)))
        length = vectors.shortened_length(len(rows[0]) if rows else 0, truncate_dim)
        stacked = vectors.stack_vectors(rows, len(rows), length, normalizes=normalize_embeddings)
        return stacked[0] if given.is_one else stacked

    def files_in(self, folder: Any) -> list[str]:
        """List the pictures in and below a folder.

        Args:
            folder: Its path.

        Returns:
            Their paths, sorted.
        """
        return [picture.name for picture in check_pictures(folder).pictures]


class ImageEmbeddingTask(Task):
    name = "image_embedding"
    image_heads = "Model", "ModelWithProjection"
    image_auto_class = "AutoModel"
    run_options = ("truncate_dim",)
    agreement = vectors.AGREEMENT
    distillation = "squared"

    def matches_config(self, config: Any) -> bool:
        is_of_images = hasattr(config, "num_channels") and not hasattr(config, "vocab_size")
        return is_of_images and not config.is_encoder_decoder

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        """A picture gets its vector alone, and a tensor all of the model's outputs."""
        for is_picture, (outputs,) in model.map_groups(
            (isinstance(x, Picture), [x]) for x in items
        ):
            if is_picture:
                outputs = {"embedding": _choose_vector(outputs)[: options.truncate_dim]}
            elif options.truncate_dim:
                raise ValueError("--truncate-dim is for pictures, and not for tensors")
            yield Answer({}, outputs)

    def make_pipeline(self, model: Model) -> Pipeline:
        return ImageEmbedder(model)

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        def predict(model: Model) -> np.ndarray:
            return np.stack(list(map(_choose_vector, model.map(items))))

        return Dataset(items, predict, (), self.agreement)

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        return search_proxy.among_halves(self.make_dataset(items), len(items) + len(others))
