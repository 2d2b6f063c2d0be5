"""`blockwright generate`"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from blockwright.cli.output import JsonFlag, errors, print_json
from blockwright.cli.text_options import announce


def _show(piece: str) -> None:
    """A model's control characters must not steer the terminal."""
    if sys.stdout.isatty():
        piece = "".join(
            c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else repr(c)[1:-1]
            for c in piece
        )
    print(piece, end="", flush=True)


def _ask() -> str | None:
    """None at the end of the input."""
    if sys.stdin.isatty():
        errors.print("> ", end="")
    return line.rstrip("\r\n") if (line := sys.stdin.readline()) else None


def generate(
    file: Annotated[Path, typer.Argument(help="A .bwx of a language model, T5 or BART.")],
    prompt: Annotated[
        str | None,
        typer.Option(
            help="What to answer or continue, or - to read it from standard input.",
            show_default="a chat",
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message of a chat.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens of an answer.")] = 256,
    temperature: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="How freely to sample. 0 takes the likeliest token.",
            show_default="the model's",
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=0, help="Sample among only this many tokens.", show_default="the model's"),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(
            help="Sample among the likeliest tokens that have this share.",
            show_default="the model's",
        ),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, repeats are less likely.", show_default="the model's"),
    ] = None,
    beams: Annotated[
        int | None,
        typer.Option(min=1, help="The width of a beam search.", show_default="the model's"),
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A text before which to stop. Repeat it for several.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The same seed gives the same sample.")
    ] = None,
    cache: Annotated[
        str | None,
        typer.Option(
            help="Keep the KV cache in float32, float16 or int8.", show_default="the file's"
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads to use.", show_default="all")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a prompt, or without one, chat: each line that you type is a message.

    It needs no PyTorch. In a chat, Ctrl-C stops an answer, and Ctrl-D ends the chat.
    """
    from blockwright.runtime import load
    from blockwright.tasks.conversation import Conversation
    from blockwright.tasks.generator import PromptTooLongError
    from blockwright.tasks.programs import pipeline

    program = load(file, threads=threads)
    Conversation.check_writes_text(program, str(file))
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
    }
    options |= {
        "repetition_penalty": repetition_penalty,
        "num_beams": beams,
        "stop": stop,
        "seed": seed,
    }
    conversation = Conversation(pipeline(program, cache=cache), system, options, is_raw=raw)
    if prompt is not None:
        prompt = sys.stdin.read() if prompt == "-" else prompt
        if as_json:
            print_json(asdict(conversation.answer_once(prompt)))
        else:
            conversation.answer(prompt, _show, announce)
        return
    if as_json:
        raise ValueError("--json needs --prompt")
    while (message := _ask()) is not None:
        try:
            if message.strip():
                conversation.answer(message, _show, announce)
        except PromptTooLongError as error:
            announce(f"That message was left out: {error}.")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
