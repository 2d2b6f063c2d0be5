"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, NonNegativeInt, PositiveInt

from blockwright.cpu.attention.pages import PAGE_TOKENS
from blockwright.runtime.generating.stepper import MOST_SEQUENCES
from blockwright.serving.admission import ON_END
from blockwright.serving.bodies import (
    Body,
    Inputs,
    ListOf,
    catalog_of,
    list_inputs,
    respond,
    to_json,
)
from blockwright.serving.generating import Event
from blockwright.serving.models import QueuedModel, ServedModel
from blockwright.serving.refusals import Cause, RefusalError
from blockwright.tasks.generator import Generation, GenerationRequest, Generator, read_options

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_CHAT_TOKENS = 4096  # the cache sets aside room for all that an answer may come to
_MOST_CHOICES = MOST_SEQUENCES // 4  # so that one request cannot fill the running batch


class StreamOptions(Body):
    without_effect = ("include_obfuscation",)
    include_usage: bool = False


class _GeneratingRequest(Body):
    without_effect = (
        *("user", "metadata", "service_tier", "safety_identifier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention"),
    )
    neutral_values: ClassVar = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
        **dict.fromkeys(("logprobs", "echo", "store"), (False,)),
        **dict.fromkeys(("logit_bias", "tools", "functions", "suffix"), ({}, [], "")),
        "best_of": (1,),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }
    model: str = ""
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    n: PositiveInt = 1
    seed: int | None = None
    stop: _Stop | Annotated[ListOf[_Stop], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are vLLM's additions to the protocol.
    top_k: int = Field(0, ge=-1)
    min_tokens: NonNegativeInt | None = None
    repetition_penalty: float | None = Field(None, gt=0)

    def prepare(
        self, served: ServedModel, model: QueuedModel, prompts: Sequence[Any], most_new: int | None
    ) -> list[GenerationRequest]:
        """`n` for each prompt, each with a seed of its own."""
        served.check_count(count := len(prompts) * self.n)
        if count > _MOST_CHOICES:
            message = f"the request asks for {count:,} choices, and the limit is {_MOST_CHOICES}"
            raise RefusalError(Cause.TOO_MANY, message, "n")
        if self.min_tokens and self.stop:
            message = "min_tokens is not supported with stop, which could end the text sooner"
            raise RefusalError(Cause.INVALID, message, "min_tokens")
        options = self.model_dump(include={"temperature", "stop", "repetition_penalty"})
        options |= {"top_k": max(self.top_k, 0), "top_p": max(self.top_p, 1e-9)}
        options["min_new_tokens"] = self.min_tokens
        stepper = model.scheduler.stepper
        room = stepper.pages * PAGE_TOKENS
        options["max_new_tokens"] = most_new or max(min(_CHAT_TOKENS, room // 4), 1)
        most_in_all = None if most_new or stepper.window else room
        seeds = [None if self.seed is None else (self.seed + n) % 2**64 for n in range(self.n)]
        requests = model.collect(
            served.pipeline._prepare(prompt, read_options(options | {"seed": seed}), most_in_all)
            for prompt in prompts
            for seed in seeds
        )
        served.check_tokens(sum(request.prompt_tokens for request in requests))
        return requests


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    neutral_values: ClassVar = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | ListOf[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [x.text for x in self.content]
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(parts), **named}


class ChatRequest(_GeneratingRequest):
    messages: Annotated[ListOf[ChatMessage], Field(min_length=1)]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None


class CompletionRequest(_GeneratingRequest):
    prompt: Inputs
    max_tokens: PositiveInt = 16


class _Reply:
    """The answer to one request, whole or as a stream of events."""

    def __init__(self, body: _GeneratingRequest, model: str, events: AsyncIterator[Event]) -> None:
        self._body, self._events, self._is_chat = body, events, isinstance(body, ChatRequest)
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "model": model}
        self._created, self._results = int(time.time()), dict[int, Generation]()

    def _choice(self, index: int, text: str, reason: str | None, *, is_first: bool) -> Any:
        content: dict[str, Any] = {"text": text}
        if self._is_chat:
            message = {"role": "assistant"} if is_first else {}
            content = {"delta" if self._body.stream else "message": message | {"content": text}}
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _count_usage(self) -> dict[str, Any]:
        firsts = [one for index, one in self._results.items() if not index % self._body.n]
        read = sum(one.prompt_tokens for one in firsts)
        written = sum(len(one.token_ids) for one in self._results.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(one.reused_tokens for one in firsts)},
        }

    def _wrap(self, choices: Sequence[Any], usage: Any = None) -> dict[str, Any]:
        return {**self._head, "created": self._created, "choices": choices, "usage": usage}

    async def gather(self) -> dict[str, Any]:
        self._results = {n: one async for n, one in self._events if isinstance(one, Generation)}
        choices = [
            self._choice(index, one.text, one.finish_reason, is_first=True)
            for index, one in sorted(self._results.items())
        ]
        return self._wrap(choices, self._count_usage())

    async def stream(self) -> AsyncIterator[bytes]:
        begun = set[int]()
        async for index, news in self._events:
            text, reason = (news, None) if isinstance(news, str) else ("", news.finish_reason)
            if isinstance(news, Generation):
                self._results[index] = news
            choice = self._choice(index, text, reason, is_first=index not in begun)
            begun.add(index)
            yield b"data: %b\n\n" % to_json(self._wrap([choice]))
        if self._body.stream_options.include_usage:
            yield b"data: %b\n\n" % to_json(self._wrap([], self._count_usage()))
        yield b"data: [DONE]\n\n"


async def _generate(
    body: _GeneratingRequest, request: Request, prompts: Sequence[Any], most_new: int | None
) -> Response:
    served = catalog_of(request).find(body.model, Generator, "a model that writes text")
    size = len(await request.body())
    prepared = await served.run_blocking(
        lambda model: body.prepare(served, model, prompts, most_new), size
    )
    events = served.generation_loop.start(prepared, request.scope[ON_END], wants_pieces=body.stream)
    reply = _Reply(body, served.name, events)
    if not body.stream:
        return respond(await reply.gather())
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(reply.stream(), headers=headers, media_type="text/event-stream")


@router.post("/chat/completions")
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    """The assistant's next message."""
    messages = [message.for_template() for message in body.messages]
    return await _generate(body, request, [messages], body.max_completion_tokens or body.max_tokens)


@router.post("/completions")
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    """What follows a text, or what T5 or BART makes of it."""
    return await _generate(body, request, list_inputs(body.prompt), body.max_tokens)
