"""The pipelines of the tasks that give an item one logit for each label, or one score."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.program.notes import SCORE_ACTIVATIONS
from blockwright.tasks import zero_shot
from blockwright.tasks.measures import softmax
from blockwright.tasks.model import Model
from blockwright.tasks.pipeline import (
    IN_NUMPY,
    Pipeline,
    as_list,
    check_pictures,
    check_texts,
    check_unchanged,
)

Ranked = list[dict[str, Any]]

_FUNCTIONS = "softmax", "sigmoid", "none"
_NOT_GIVEN: Any = "best"


def activate(logits: np.ndarray, function: str) -> np.ndarray:
    if function == "softmax":
        return softmax(logits)
    return np.vectorize(SCORE_ACTIVATIONS.get(function, float), "d")(logits.astype(float))  # type: ignore[no-any-return]


def rank_labels(
    logits: np.ndarray, names: Sequence[str], function: str, count: int | None
) -> Ranked:
    scores = activate(logits, function)
    return [
        {"label": names[index] if names else f"LABEL_{index}", "score": float(scores[index])}
        for index in np.argsort(-logits, kind="stable")[:count]
    ]


class _Classifier(Pipeline):
    def __init__(self, model: Model, function: str) -> None:
        super().__init__(model)
        self._function = model.notes.score_activation or function

    def _rank_items(
        self, items: Sequence[Any], top_k: int | None, function: str | None, batch_size: int | None
    ) -> list[Ranked]:
        if function is not None and function not in _FUNCTIONS:
            raise ValueError(f"function_to_apply must be one of {_FUNCTIONS}, got {function!r}")
        count = None if top_k is None else as_int(top_k, "top_k", 1)
        return [
            rank_labels(logits, self._model.notes.labels, function or self._function, count)
            for logits in self._model.first_outputs(items, batch_size=batch_size)
        ]


def _as_item(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        if "text" not in given or given.keys() - {"text", "text_pair"}:
            raise ValueError(f"a dict must have 'text', and may have 'text_pair'; got {[*given]}")
        given = [given["text"], *([] if given.get("text_pair") is None else [given["text_pair"]])]
    parts = check_texts(given, "an item's parts")
    if len(parts) not in (1, 2):
        raise ValueError(f"an item is a text or a pair, got {len(parts)} texts")
    return tuple(parts)


class TextClassifier(_Classifier):
    """A classifier or a reranker. Call it as a transformers pipeline, or use it as a CrossEncoder.

    A text that is past the length limit is cut, and `program.truncated_texts` counts those.
    """

    def __call__(
        self,
        texts: Any,
        candidate_labels: str | Iterable[str] | None = None,
        *,
        top_k: int | None = _NOT_GIVEN,
        function_to_apply: str | None = None,
        hypothesis_template: str = zero_shot.TEMPLATE,
        multi_label: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Classify texts by the model's own labels, or with an NLI model by any that you give.

        Args:
            texts: A text, a dict with `text` and `text_pair`, or a list of either.
            candidate_labels: The labels for zero-shot classification, as a list or with commas.
            top_k: How many labels to give for each text, or None for all.
            function_to_apply: What makes scores of logits: "softmax", "sigmoid" or "none". The
                default is the model's own.
            hypothesis_template: The sentence that stands for a candidate label, which takes the
                place of its `{}`.
            multi_label: Whether candidate labels are scored each on its own, and not as rivals.
            batch_size: The most texts in one request. The default is 32.
            **options: Those of a tokenizer that change nothing here: `truncation=True`, `padding`,
                and a `max_length` that is the file's.

        Returns:
            A list with `{"label", "score"}` for each text. With `top_k`, each text has a list of
            those, best first. With `candidate_labels`, each has `{"sequence", "labels", "scores"}`.
            In those two cases, and for a dict, a single input's result is not put in a list.

        Raises:
            TypeError: If an item is not a text.
            ValueError: If `candidate_labels` are given and the model has no label for entailment.
        """
        limits, paddings = (None, self._model.max_tokens), (True, False, "longest", "max_length")
        check_unchanged(options, truncation=(True,), padding=paddings, max_length=limits)
        if candidate_labels is not None:
            question = zero_shot.ZeroShot(
                self._model.notes, candidate_labels, hypothesis_template, multi_label
            )
            scored = question.score(self._model, check_texts(texts, "texts"), batch_size)
            results = [{"sequence": text, **question.rank(scores)} for text, scores in scored]
            return results[0] if isinstance(texts, str) else results
        is_one = isinstance(texts, str | Mapping)
        items = list(map(_as_item, [texts] if is_one else as_list(texts, "texts")))
        wants_best = top_k is _NOT_GIVEN
        ranked = self._rank_items(items, 1 if wants_best else top_k, function_to_apply, batch_size)
        if not wants_best:
            return ranked[0] if is_one else ranked
        return ranked[0][0] if isinstance(texts, Mapping) else [best for (best,) in ranked]

    def predict(
        self,
        pairs: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        apply_softmax: bool = False,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Score pairs of texts, as `CrossEncoder.predict` does.

        Args:
            pairs: A list of pairs, such as a query and a document, or one pair.
            prompt_name, prompt: A prompt for the first text, as `Embedder.encode` takes them.
            apply_softmax: Whether the scores of a model with several labels become probabilities.
            batch_size: The most pairs in one request. The default is 32.
            **options: As `Embedder.encode` takes them.

        Returns:
            A float32 array with a score for each pair, through the model's saved activation. A
            model with several labels gives a row for each. One pair's result has no such axis.

        Raises:
            TypeError, ValueError: If an item is not a pair of texts.
        """
        check_unchanged(options, **IN_NUMPY)
        listed = as_list(pairs, "pairs")
        is_one = bool(listed) and isinstance(listed[0], str)
        items = list(map(_as_item, [listed] if is_one else listed))
        if any(len(item) != 2 for item in items):
            raise ValueError("each item must be a pair of texts")
        if not items:
            return np.empty(0, np.float32)
        notes = self._model.notes
        chosen = notes.choose_prompt(prompt_name, prompt)
        logits = np.stack(
            list(self._model.first_outputs(items, prompt=chosen, batch_size=batch_size))
        )
        scores = activate(logits, notes.score_activation)
        scores = (
            scores[:, 0] if scores.shape[1] == 1 else softmax(scores) if apply_softmax else scores
        )
        return scores.astype(np.float32)[0 if is_one else ...]

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> Ranked:
        """Order documents by their relevance to a query, as `CrossEncoder.rank` does.

        Args:
            query: The query.
            documents: The texts to order.
            top_k: How many to give, or None for all.
            return_documents: Whether each result has its `text` too.
            **options: As `predict` takes them.

        Returns:
            A list of `{"corpus_id", "score"}`, best first. The id is the place in `documents`.

        Raises:
            ValueError: If the model gives several scores for a pair.
        """
        count = None if top_k is None else as_int(top_k, "top_k", 1)
        texts = check_texts(as_list(documents, "documents"), "documents")
        scores = self.predict([(query, text) for text in texts], **options)
        if scores.ndim > 1:
            raise ValueError(f"ranking needs one score, but this model gives {scores.shape[1]}")
        return [
            {"corpus_id": index, "score": float(scores[index])}
            | ({"text": texts[index]} if return_documents else {})
            for index in np.argsort(-scores, kind="stable")[:count].tolist()
        ]


class ImageClassifier(_Classifier):
    """A classifier of pictures. Call it as transformers' `image-classification` pipeline."""

    def __call__(
        self,
        pictures: Any,
        *,
        top_k: int | None = 5,
        function_to_apply: str | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Label pictures. Other threads decode them while the model runs.

        Args:
            pictures: A path, a file's bytes, a PIL image or an array of pixels from 0 to 255; a
                folder, which stands for the pictures in and below it; or a list of any of those.
            top_k: How many labels to give for each picture, or None for all.
            function_to_apply, batch_size: As `TextClassifier` takes them.

        Returns:
            For one picture, a list of `{"label", "score"}`, best first. Otherwise there is such a
            list for each. If a folder was given, each dict also has the picture's `file`.

        Raises:
            FormatError: If a picture is damaged, or has over 80 million pixels. It is named.
            OSError: If a file cannot be opened.
            ImportError: If the `[image]` extra is not installed.
        """
        given = check_pictures(pictures)
        ranked = self._rank_items(given.pictures, top_k, function_to_apply, batch_size)
        if given.has_folder:
            pairs = zip(ranked, given.pictures, strict=True)
            ranked = [[{**one, "file": picture.name} for one in row] for row, picture in pairs]
        return ranked[0] if given.is_one else ranked
