"""How good a pruned model is, beside the dense one."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockwright.workflows.examples import Batch, Examples
from blockwright.workflows.pretrained import TextModel

_BATCH_TOKENS = 512
_NEIGHBOURS = 10
_MOST_QUERIES = 2000


@dataclass(frozen=True)
class Score:
    measure: str
    dense: float
    sparse: float

    @property
    def drop(self) -> float:
        """A rise in perplexity, as a share of it. For the other measures, their fall."""
        drop = self.dense - self.sparse
        drop = -drop / self.dense if self.measure == "perplexity" else drop
        return math.inf if math.isnan(drop) else drop


def _correlation(a: Tensor, b: Tensor) -> float:
    a, b = (t.double().flatten() - t.double().mean() for t in (a, b))
    return float(F.cosine_similarity(a, b, dim=0, eps=1e-300))


def _share_equal(a: Tensor, b: Tensor) -> float:
    return float((a == b).double().mean())


def _f1(a: Tensor, b: Tensor) -> float:
    either = int(a.sum() + b.sum())
    return 2 * int((a & b).sum()) / either if either else 1.0


def _neighbour_overlap(dense: Tensor, sparse: Tensor) -> float:
    count, queries = min(_NEIGHBOURS, len(dense) - 1), torch.arange(min(len(dense), _MOST_QUERIES))
    nearest = []
    for embeddings in (dense, sparse):
        similarities = embeddings[queries] @ embeddings.T
        similarities[queries, queries] = -math.inf
        nearest.append(similarities.topk(count).indices)
    return float((nearest[0][:, :, None] == nearest[1][:, None]).any(2).double().mean())


class Judge:
    """With labels, it scores both models on them. Without, the dense model is right."""

    def __init__(self, model: TextModel, examples: Examples) -> None:
        self._model, self._examples = model, examples.by_length()
        self._dense: Tensor | None = None

    def _result(self, output: Any, batch: Batch) -> Tensor:
        real = batch["attention_mask"].bool()
        if self._model.output == "embedding":
            return F.normalize(self._model.sentences.embed(output[0], real))
        if self._model.output == "next_token":
            follows = real[:, 1:]
            logits, tokens = output.logits[:, :-1][follows], batch["input_ids"][:, 1:][follows]
            return F.cross_entropy(logits, tokens, reduction="none")
        return output.logits  # type: ignore[no-any-return]

    def _results(self, module: nn.Module) -> Tensor:
        with torch.no_grad():
            batches = self._examples.batches(_BATCH_TOKENS)
            return torch.cat([self._result(module(**batch), batch) for batch in batches])

    def scores(self, module: nn.Module) -> list[Score]:
        """The first is the one that counts."""
        if self._dense is None:
            self._dense = self._results(self._model.module)
        both, labels = (self._dense, self._results(module)), self._examples.labels
        (dense, sparse), kind = both, self._model.output
        if kind == "next_token":
            return [Score("perplexity", *(float(t.double().mean().exp()) for t in both))]
        if kind == "embedding":
            found = [Score("cosine similarity", 1, float((dense * sparse).sum(1).mean()))]
            if len(dense) > 1:
                found.append(Score("top-10 overlap", 1, _neighbour_overlap(dense, sparse)))
            return found
        if kind == "label":
            dense, sparse = dense.argmax(1), sparse.argmax(1)
            name, compare = "accuracy", _share_equal
        elif kind == "labels":
            dense, sparse, name, compare = dense > 0, sparse > 0, "micro F1", _f1
        else:
            name, compare = "correlation", _correlation
        title = "agreement" if kind == "label" else f"{name} with the dense model"
        found = [Score(title, 1, compare(sparse, dense))]
        if labels is not None:
            found.insert(0, Score(name, compare(dense, labels), compare(sparse, labels)))
        return found
