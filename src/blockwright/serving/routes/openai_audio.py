"""OpenAI's `/v1/audio/transcriptions` and `/v1/audio/translations`."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from blockwright.formats import sound, subtitles
from blockwright.serving.bodies import catalog_of, respond
from blockwright.serving.models import MOST_RECORDING_HOURS, QueuedModel
from blockwright.tasks.speech import Transcriber

router = APIRouter(prefix="/v1/audio", tags=["OpenAI"])


class TranscriptionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    file: UploadFile
    model: str = ""
    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    # These are taken only at the values that ask for nothing more.
    prompt: Literal[""] = ""
    temperature: float = Field(0, ge=0, le=0)
    stream: Literal["false"] = "false"
    granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")


def _describe_segments(chunks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "id": number,
            "start": one["timestamp"][0],
            "end": one["timestamp"][1],
            "text": one["text"],
        }
        for number, one in enumerate(chunks)
    ]


async def _transcribe(form: TranscriptionRequest, request: Request, task: str) -> Response:
    served = catalog_of(request).find(form.model, Transcriber, "a speech model")
    wanted = form.response_format

    def transcribe(model: QueuedModel) -> dict[str, Any]:
        samples = sound.read_samples(form.file.file.read(), MOST_RECORDING_HOURS)
        options: Any = {"language": form.language, "task": task, "return_language": True}
        is_timed = wanted not in ("json", "text")
        found = Transcriber(model)(samples, return_timestamps=is_timed, **options)
        return {**found, "text": found["text"].strip(), "duration": len(samples) / sound.RATE}

    found = await served.run_blocking(transcribe, form.file.size or 0)
    if wanted in subtitles.FORMATS:
        return PlainTextResponse(b"".join(subtitles.encode(found["chunks"], wanted)))
    if wanted == "verbose_json":
        return respond({"task": task, "segments": _describe_segments(found.pop("chunks")), **found})
    if wanted == "text":
        return PlainTextResponse(found["text"] + "\n")
    return respond({"text": found["text"]})


@router.post("/transcriptions")
async def create_transcription(
    form: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], request: Request
) -> Response:
    """What is said in a WAV, FLAC, MP3 or OGG file."""
    return await _transcribe(form, request, "transcribe")


@router.post("/translations")
async def create_translation(
    form: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], request: Request
) -> Response:
    """The same, in English."""
    return await _transcribe(form, request, "translate")
