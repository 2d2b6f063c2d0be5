"""A model's chat template, rendered as transformers does it, in Jinja's sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from blockwright.core.extras import require
from blockwright.formats.generation_settings import GenerationSettings


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


@functools.lru_cache(16)
def _compile(template: str) -> Any:
    sandbox = require("jinja2.sandbox", extra="text", purpose="a chat")
    from jinja2.ext import Extension

    class Generation(Extension):
        """It marks the assistant's part for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)
    return environment.from_string(template)


def render_chat(settings: GenerationSettings, messages: Sequence[Any]) -> str:
    """Up to where the assistant's next message begins."""
    if not settings.chat_template:
        raise ValueError("this model has no chat template, so give it a text, and not messages")
    for number, message in enumerate(messages, 1):
        fields = (
            [message.get(key) for key in ("role", "content")]
            if isinstance(message, Mapping)
            else [None]
        )
        if not all(isinstance(field, str) for field in fields):
            raise TypeError(f"message {number} needs a text under 'role', and one under 'content'")
    variables = {"tools": None, "documents": None, **settings.special_tokens}
    variables |= {"messages": messages, "add_generation_prompt": True}  # type: ignore[dict-item]
    try:
        return str(_compile(settings.chat_template).render(variables))
    except ImportError:
        raise
    except Exception as error:  # the template is a program, and may fail in any way
        raise ValueError(f"the model's chat template failed on these messages: {error}") from None
