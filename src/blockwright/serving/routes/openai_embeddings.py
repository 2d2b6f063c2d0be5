"""OpenAI's `/v1/embeddings` and `/v1/models`."""

import base64
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import PositiveInt

from blockwright.serving.bodies import Body, Inputs, catalog_of, list_inputs, respond
from blockwright.serving.models import ServedModel, TextOptions
from blockwright.serving.refusals import Cause, RefusalError
from blockwright.tasks.embedding import Embedder
from blockwright.tasks.vectors import normalize

router = APIRouter(prefix="/v1", tags=["OpenAI"])


class EmbeddingRequest(Body):
    without_effect = ("user",)
    input: Inputs
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None


async def embed(
    served: ServedModel,
    inputs: Inputs,
    dimensions: int | None,
    options: TextOptions,
    *,
    wants_unscaled: bool = False,
) -> tuple[np.ndarray, int]:
    """The vectors as the model gives them, and the number of tokens."""
    if (dimensions or 0) > (most := served.pipeline.get_embedding_dimension()):
        raise RefusalError(Cause.INVALID, f"dimensions may be at most {most}", "dimensions")
    if "" in (items := list_inputs(inputs)):
        raise RefusalError(Cause.EMPTY, f"item {items.index('') + 1} is an empty text")
    vectors, tokens = await served.run_texts(items, options)
    if wants_unscaled and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4):
        message = "normalize cannot be false, since this model scales its vectors to length 1"
        raise RefusalError(Cause.INVALID, message, "normalize")
    return vectors[:, :dimensions], tokens


@router.post("/embeddings")
async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
    """A vector for each text. It has length 1 if the model compares by cosine."""
    served = catalog_of(request).find(body.model, Embedder, "an embedding model")
    vectors, tokens = await embed(served, body.input, body.dimensions, TextOptions())
    if served.pipeline.similarity_fn_name == "cosine":
        vectors = normalize(vectors)
    rows = (
        vectors.tolist()
        if body.encoding_format == "float"
        else [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in vectors]
    )
    data = [{"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return respond({"object": "list", "data": data, "model": served.name, "usage": usage})


def _describe(served: ServedModel) -> dict[str, Any]:
    fixed = {"object": "model", "owned_by": "blockwright", "task": served.model.task.name}
    return {"id": served.name, "created": served.loaded_at, **fixed}


@router.get("/models")
async def list_models(request: Request) -> Response:
    models = catalog_of(request).models.values()
    return respond({"object": "list", "data": list(map(_describe, models))})


@router.get("/models/{name:path}")
async def retrieve_model(name: str, request: Request) -> Response:
    return respond(_describe(catalog_of(request).find(name)))
