"""Timed text as SubRip (`.srt`) or WebVTT (`.vtt`)."""

import html
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

FORMATS = "srt", "vtt"


def _format_time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def encode(chunks: Iterable[Mapping[str, Any]], file_format: str) -> Iterator[bytes]:
    is_vtt = file_format == "vtt"
    yield b"WEBVTT\n\n" * is_vtt
    spoken = (chunk for chunk in chunks if chunk["text"].strip())
    for number, chunk in enumerate(spoken, 1):
        start, end = (_format_time(time, "." if is_vtt else ",") for time in chunk["timestamp"])
        # A blank line would end the cue, and an arrow would start another.
        text = " ".join(chunk["text"].split())
        text = (
            html.escape(text, quote=False)
            if is_vtt
            else text.replace("-->", "\N{RIGHTWARDS ARROW}")
        )
        yield f"{number}\n{start} --> {end}\n{text}\n\n".encode()
