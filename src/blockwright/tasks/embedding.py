"""Embedding: a vector for each text, pooled from an encoder's states.

No architecture marks it. It is the task of an encoder with no head, or with only that of a masked
language model.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockwright.formats.labels import are_mostly_numbers, read_scores
from blockwright.program.notes import Notes
from blockwright.tasks import retrieval, search_proxy, vectors
from blockwright.tasks.base import Answer, RunOptions, Task
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.measures import Measure, cosines, pearson, side_by_side, spearman
from blockwright.tasks.model import Model
from blockwright.tasks.pipeline import IN_NUMPY, Pipeline, check_texts, check_unchanged

_SCORE_COLUMNS = "score", "label", "similarity", "similarityscore", "relatednessscore"


class Embedder(vectors.VectorPipeline):
    """An embedder of texts. Use it as a `SentenceTransformer`.

    A text that is past the length limit is cut, and `program.truncated_texts` counts those.
    """

    @property
    def prompts(self) -> dict[str, str]:
        """The prompts that the file stores, by name."""
        return dict(self._model.notes.prompts)

    @property
    def max_seq_length(self) -> int:
        """The most tokens of a text that it reads."""
        return self._model.max_tokens

    @property
    def similarity_fn_name(self) -> str:
        """How `similarity` compares vectors, such as "cosine"."""
        return self._model.notes.similarity or "cosine"

    def get_embedding_dimension(self) -> int:
        """Give the length of its vectors.

        Returns:
            That length.
        """
        return int(next(iter(self.program.outputs.values())).shape[-1])

    get_sentence_embedding_dimension = get_embedding_dimension

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> np.ndarray:
        """Make a vector of each text.

        Args:
            texts: A text, or an iterable of them.
            prompt_name: Which of `prompts` to put before each text. The default is the model's.
            prompt: A text to put there instead, such as "query: ", or "" for none.
            truncate_dim: How many of each vector's first numbers to keep.
            normalize_embeddings: Whether the vectors are then scaled to a length of 1.
            batch_size: The most texts in one request. The default is 32.
            **options: Those of sentence-transformers that change nothing here, such as
                `show_progress_bar`, `device="cpu"` and `convert_to_tensor=False`.

        Returns:
            A float32 array with a row for each text, or the vector of a single text.

        Raises:
            TypeError: If an item is not a text.
            ValueError: If the model has no prompt called `prompt_name`.
        """
        check_unchanged(options, **IN_NUMPY, precision=("float32", None))
        listed, chosen = (
            check_texts(texts, "texts"),
            self._model.notes.choose_prompt(prompt_name, prompt),
        )
        length = vectors.shortened_length(self.get_embedding_dimension(), truncate_dim)
        rows = self._model.first_outputs(listed, prompt=chosen, batch_size=batch_size)
        stacked = vectors.stack_vectors(rows, len(listed), length, normalizes=normalize_embeddings)
        return stacked[0] if isinstance(texts, str) else stacked

    def _encode_as(self, names: Sequence[str], texts: Any, options: dict[str, Any]) -> np.ndarray:
        if options.get("prompt") is None and options.get("prompt_name") is None:
            options["prompt"] = vectors.find_prompt(self._model.notes, names)
        return self.encode(texts, **options)

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """Encode with the prompt called "query", if the model has one.

        Args:
            texts, **options: As `encode` takes them.

        Returns:
            The vectors, as `encode` gives them.
        """
        return self._encode_as(vectors.QUERY_PROMPTS, texts, options)

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """Encode with the prompt called "document", "passage" or "corpus", if the model has one.

        Args:
            texts, **options: As `encode` takes them.

        Returns:
            The vectors, as `encode` gives them.
        """
        return self._encode_as(vectors.DOCUMENT_PROMPTS, texts, options)


class _EmbeddedPairs(NamedTuple):
    vectors: np.ndarray
    """Of each pair's first text, and then of its second."""
    similarities: np.ndarray


def _beside_scores(pairs: _EmbeddedPairs, scores: np.ndarray) -> np.ndarray:
    return side_by_side(pairs.similarities, scores)


def _on_vectors(measure: Measure) -> Measure:
    return replace(
        measure, score_examples=lambda a, b: measure.score_examples(a.vectors, b.vectors)
    )


class EmbeddingTask(Task):
    name = "embedding"
    auto_class = "AutoModel"
    pools_tokens = takes_prompts = True
    run_options = ("truncate_dim",)
    distillation = "squared"
    quality = (
        Measure("Spearman correlation", _beside_scores, spearman),
        Measure("Pearson correlation", _beside_scores, pearson),
    )
    agreement = vectors.AGREEMENT
    demo_agreement = Measure(
        "mean_cosine_similarity",
        cosines,
        wording="mean cosine similarity {value:.3f} on {sentences} other sentences",
    )

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        for outputs in model.map(items):
            yield Answer({}, {name: x[..., : options.truncate_dim] for name, x in outputs.items()})

    def make_pipeline(self, model: Model) -> Pipeline:
        return Embedder(model)

    def make_proxy(self, items: Sequence[Any], others: Sequence[Any]) -> Dataset:
        return search_proxy.for_embedder(items, len(items) + len(others))

    def _make_scored_pairs(self, pairs: Sequence[tuple[str, ...]], scores: Any) -> Dataset:
        items = [(text,) for pair in pairs for text in pair]

        def predict(model: Model) -> _EmbeddedPairs:
            found = np.stack(list(model.first_outputs(items)))
            similarities = vectors.compare_pairs(found[::2], found[1::2], model.notes.similarity)
            return _EmbeddedPairs(found, similarities)

        agreement = tuple(map(_on_vectors, self.agreement))
        return Dataset(items, predict, self.quality, agreement, np.array(scores), noun="pairs")

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        """A search set, pairs with scores, or any texts. A pair with no score is two texts."""
        if path.is_dir():
            return retrieval.read_for_embedder(path, options)
        file = options.open_table(path)
        texts = options.choose_texts(file.extract_texts(wants_labels=False))
        if options.wants_labels and len(texts.texts[0]) == 2:
            scored = file.extract_texts(wants_labels=True, label_names=_SCORE_COLUMNS)
            scored = options.choose_texts(scored)
            # Unless they were asked for, labels that are mostly no numbers are another task's.
            if scored.labels and (options.columns.labels or are_mostly_numbers(scored)):
                return self._make_scored_pairs(scored.texts, read_scores(scored)).with_table(scored)
        items = [(text,) for record in texts.texts for text in record if text]
        return replace(self.make_dataset(items).with_table(texts), noun="texts")
