"""Embedding: a vector for each text, pooled from an encoder's states.

No architecture marks it. It is the task of an encoder with no head, or with only that of a masked
language model.
"""

from blockwright.tasks.base import Task
from blockwright.tasks.measures import Measure, mean_cosine, neighbour_overlap


class EmbeddingTask(Task):
    name = "embedding"
    auto_class = "AutoModel"
    pools_tokens = True
    agreement = (
        Measure("cosine similarity", mean_cosine),
        Measure("top-10 overlap", neighbour_overlap, is_share=True, least_rows=2),
    )
    demo_agreement = Measure(
        "mean_cosine_similarity",
        mean_cosine,
        wording="mean cosine similarity {value:.3f} on {sentences} other sentences",
    )

    def select_texts(self, records: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
        """A pair is two texts to embed."""
        return [(text,) for record in records for text in record if text]
