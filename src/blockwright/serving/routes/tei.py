"""Text Embeddings Inference's routes. Each also stands after `/models/NAME`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field, PositiveInt, ValidationError

from blockwright import __version__
from blockwright.program.summary import describe_layers
from blockwright.serving.bodies import (
    Body,
    Inputs,
    ListOf,
    catalog_of,
    explain_errors,
    list_inputs,
    respond,
)
from blockwright.serving.models import ServedModel, TextOptions
from blockwright.serving.routes import openai_embeddings
from blockwright.tasks.classifiers import TextClassifier, activate, rank_labels
from blockwright.tasks.embedding import Embedder
from blockwright.tasks.vectors import normalize

router = APIRouter(tags=["Text Embeddings Inference"])

_TextOrPair = Annotated[ListOf[str], Field(min_length=1, max_length=2)]


class _TextRequest(Body):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    def text_options(self, prompt: str | None = None) -> TextOptions:
        side = self.truncation_direction and self.truncation_direction.lower()
        return TextOptions(prompt, self.truncate, side)


class EmbedRequest(_TextRequest):
    neutral_values: ClassVar = {"encoding_format": ("float",)}
    inputs: Inputs
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: PositiveInt | None = None


class RerankRequest(_TextRequest):
    query: str
    texts: ListOf[str]
    raw_scores: bool = False
    return_text: bool = False


class PredictRequest(_TextRequest):
    neutral_values: ClassVar = {"parameters": ({},)}
    inputs: str | _TextOrPair | ListOf[_TextOrPair]
    raw_scores: bool = False


def _find(request: Request, kind: Any, noun: str) -> ServedModel:
    return catalog_of(request).find(request.path_params.get("name"), kind, noun)


def _count_scores(served: ServedModel) -> int:
    return int(next(iter(served.model.program.outputs.values())).shape[-1])


@router.post("/embed")
async def embed(body: EmbedRequest, request: Request) -> Response:
    """A vector for each text."""
    served = _find(request, Embedder, "an embedding model")
    if body.prompt_name and not all(isinstance(one, str) for one in list_inputs(body.inputs)):
        raise ValueError("prompt_name is for texts; token ids must hold their own prompt")
    options = body.text_options(served.model.notes.choose_prompt(body.prompt_name))
    vectors, _ = await openai_embeddings.embed(
        served, body.inputs, body.dimensions, options, wants_unscaled=not body.normalize
    )
    return respond((normalize(vectors) if body.normalize else vectors).tolist())


@router.post("/rerank")
async def rerank(body: RerankRequest, request: Request) -> Response:
    """Texts by their relevance to a query, best first. A score is the sigmoid of the logit."""
    named = request.path_params.get("name")
    served = catalog_of(request).find(
        named, TextClassifier, "a reranker", lambda one: _count_scores(one) == 1
    )
    pairs = [(body.query, text) for text in body.texts]
    logits = (await served.run_texts(pairs, body.text_options()))[0][:, 0]
    scores = activate(logits, "none" if body.raw_scores else "sigmoid")
    ranks = [
        {"index": index, "score": scores[index]}
        for index in np.argsort(-logits, kind="stable").tolist()
    ]
    for rank in ranks if body.return_text else ():
        rank["text"] = body.texts[rank["index"]]
    return respond(ranks)


@router.post("/predict")
async def predict(body: PredictRequest, request: Request) -> Response:
    """Every label's score, best first. A list of two texts is one pair, and not a batch."""
    served, inputs = _find(request, TextClassifier, "a text classifier"), body.inputs
    is_one = isinstance(inputs, str) or (bool(inputs) and isinstance(inputs[0], str))
    items: Sequence[Any] = [inputs] if is_one else inputs
    logits, _ = await served.run_texts(items, body.text_options())
    function = "none" if body.raw_scores else served.pipeline._function
    rows = [rank_labels(row, served.model.notes.labels, function, None) for row in logits]
    return respond(rows[0] if is_one else rows)


@router.post("/")
async def run_own_task(request: Request) -> Response:
    """The same as `/embed`, `/rerank` or `/predict`, whichever suits the model."""
    served = _find(request, Embedder | TextClassifier, "an embedding model or a text classifier")
    routes: dict[str, Any] = {
        "embedding": (embed, EmbedRequest),
        "reranker": (rerank, RerankRequest),
    }
    route, fields = routes.get(next(iter(_describe_type(served))), (predict, PredictRequest))
    try:
        body = fields.model_validate_json(await request.body())
    except ValidationError as error:
        raise explain_errors(error.errors()) from None
    return await route(body, request)  # type: ignore[no-any-return]


def _describe_type(served: ServedModel) -> dict[str, Any]:
    if isinstance(served.pipeline, Embedder):
        return {"embedding": {"pooling": "model"}}
    count = _count_scores(served)
    labels = served.model.notes.labels or [f"LABEL_{number}" for number in range(count)]
    tables = {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }
    return {"reranker" if count == 1 else "classifier": tables}


@router.get("/info")
async def info(request: Request) -> Response:
    """The model, and the server's limits."""
    served = _find(request, Embedder | TextClassifier, "an embedding model or a text classifier")
    model, limits = served.model, served.limits
    storages = Counter(layer["storage"] for layer in describe_layers(model.program._definition))
    return respond(
        {
            "model_id": model.notes.model or served.name,
            "model_sha": model.notes.commit or None,
            "model_dtype": max(storages, key=storages.__getitem__, default="float32"),
            "served_model_name": served.name,
            "model_type": _describe_type(served),
            "max_concurrent_requests": limits.max_requests,
            "max_input_length": model.max_tokens,
            "max_batch_tokens": served.queue.batch_tokens,
            "max_batch_requests": served.queue.mapper.batch_size,
            "max_client_batch_size": limits.max_items,
            "auto_truncate": served.truncates,
            "tokenization_workers": 1,
            "version": __version__,
            "sha": None,
            "docker_label": None,
        }
    )
