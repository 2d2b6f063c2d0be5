"""`/models/NAME`, which runs any task as Hugging Face's inference API does, or takes tensors."""

import base64
import binascii
import functools
from typing import Any, get_type_hints

from fastapi import APIRouter, Request, Response
from pydantic import Field, TypeAdapter, ValidationError

from blockwright.formats import sound
from blockwright.runtime.arguments import order_arguments, record_as_arrays
from blockwright.serving.bodies import Body, catalog_of, explain_errors, to_json
from blockwright.serving.models import MOST_RECORDING_HOURS, QueuedModel, ServedModel
from blockwright.serving.refusals import Cause, RefusalError
from blockwright.tasks.classifiers import ImageClassifier, TextClassifier
from blockwright.tasks.embedding import Embedder
from blockwright.tasks.generator import Generator
from blockwright.tasks.image_embedding import ImageEmbedder
from blockwright.tasks.question_answering import QuestionAnswerer
from blockwright.tasks.speech import Transcriber
from blockwright.tasks.token_classification import EntityRecognizer

router = APIRouter(tags=["Any task"])

_PARAMETER_BYTES = 16 << 10
_adapt = functools.cache(TypeAdapter)


class TaskRequest(Body):
    inputs: Any = Field(description="Texts, files in base64, or the program's inputs by name")
    parameters: dict[str, Any] = Field(
        default={}, description="The keyword arguments of its pipeline"
    )


def _read_files(inputs: Any) -> Any:
    """Only bytes reach a pipeline, which would take a text for a path."""
    if isinstance(inputs, list):
        return list(map(_read_files, inputs))
    if isinstance(inputs, bytes):
        return inputs
    try:
        return base64.b64decode(inputs.rpartition("base64,")[2], validate=True)
    except (AttributeError, binascii.Error):
        raise ValueError(
            "this is not a file in base64; a file's name or address is never opened"
        ) from None


def _classify_texts(classifier: Any, inputs: Any, **parameters: Any) -> Any:
    if "candidate_labels" not in parameters:
        listed = inputs if isinstance(inputs, list) else [inputs]
        return classifier(listed, **{"top_k": None, **parameters})

    def pair_up(found: dict[str, Any]) -> list[dict[str, Any]]:
        pairs = zip(found["labels"], found["scores"], strict=True)
        return [{"label": label, "score": score} for label, score in pairs]

    for name in parameters.keys() & {"top_k", "function_to_apply"}:
        raise ValueError(f"{name} does not go with candidate_labels")
    results = classifier(inputs, **parameters)
    return list(map(pair_up, results)) if isinstance(results, list) else pair_up(results)


def _transcribe(transcriber: Any, inputs: Any, **parameters: Any) -> Any:
    if isinstance(inputs, list):
        raise ValueError("send one recording in each request")
    return transcriber(sound.read_samples(_read_files(inputs), MOST_RECORDING_HOURS), **parameters)


def _point_to_completions(generator: Any, inputs: Any, **parameters: Any) -> Any:
    raise RefusalError(Cause.OTHER_TASK, "this model writes text; use /v1/completions")


_CALLS: dict[type, Any] = {
    Embedder: lambda embedder, inputs, **rest: embedder.encode(inputs, **rest),
    TextClassifier: _classify_texts,
    EntityRecognizer: lambda recognizer, inputs, **rest: recognizer(inputs, **rest),
    QuestionAnswerer: lambda reader, inputs, **rest: reader(inputs, **rest),
    ImageClassifier: lambda classifier, inputs, **rest: classifier(_read_files(inputs), **rest),
    ImageEmbedder: lambda embedder, inputs, **rest: embedder.encode(_read_files(inputs), **rest),
    Transcriber: _transcribe,
    Generator: _point_to_completions,
}


def _run_tensors(served: ServedModel, model: QueuedModel, body: TaskRequest) -> Any:
    definition = model.program._definition
    if body.parameters or not isinstance(body.inputs, dict):
        raise ValueError(f"give inputs by name, and no parameters, for {definition.signature}")
    arrays = record_as_arrays(definition, order_arguments(definition, (), body.inputs))
    most = served.limits.max_upload_bytes
    if (size := served.queue.mapper.prepare_item(arrays).sizes.nbytes) > most:
        message = f"the inputs and outputs would have {size:,} bytes, and the limit is {most:,}"
        raise RefusalError(Cause.TOO_LARGE, message)
    (outputs,) = model.map([arrays])
    return {"outputs": outputs}


def _check_parameters(pipeline: Any, parameters: dict[str, Any]) -> None:
    """Against the pipeline's annotations, since Python would take "false" for true."""
    if len(to_json(parameters)) > _PARAMETER_BYTES:
        raise RefusalError(Cause.TOO_LARGE, f"the parameters may have {_PARAMETER_BYTES:,} bytes")
    hints = get_type_hints(getattr(pipeline, "encode", None) or pipeline.__call__)
    for name in parameters.keys() & hints.keys():
        try:
            _adapt(hints[name]).validate_python(parameters[name], strict=True)
        except ValidationError as error:
            raise ValueError(f"parameters.{name}: {error.errors()[0]['msg']}") from None


def _answer(served: ServedModel, model: QueuedModel, body: TaskRequest) -> Any:
    inputs, call = body.inputs, _CALLS.get(type(served.pipeline))
    if call is None or (isinstance(inputs, dict) and inputs.keys() & model.program.inputs.keys()):
        return _run_tensors(served, model, body)
    _check_parameters(served.pipeline, body.parameters)
    labels = body.parameters.get("candidate_labels") or [""]
    pairings = labels.count(",") + 1 if isinstance(labels, str) else len(labels)
    served.check_count((len(inputs) if isinstance(inputs, list) else 1) * pairings)
    return call(model.task.make_pipeline(model), inputs, **body.parameters)


_BODY = {
    "application/json": {"schema": TaskRequest.model_json_schema()},
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
}


@router.post("/models/{name}", openapi_extra={"requestBody": {"content": _BODY, "required": True}})
async def run_task(name: str, request: Request) -> Response:
    """What the model's pipeline gives for these inputs. The body may also be a file itself."""
    served, data = catalog_of(request).find(name), await request.body()
    is_json = "json" in request.headers.get("content-type", "")

    def answer(model: QueuedModel) -> bytes:
        if not (is_json or served.takes_files):
            raise explain_errors([{"type": "json_invalid", "loc": ()}])
        try:
            body = TaskRequest.model_validate_json(data) if is_json else TaskRequest(inputs=data)
        except ValidationError as error:
            raise explain_errors(error.errors()) from None
        return to_json(_answer(served, model, body))

    return Response(await served.run_blocking(answer, len(data)), media_type="application/json")
