"""What the server accepts."""

from dataclasses import dataclass, fields

from blockwright.core.arguments import as_int, as_number


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a server accepts. Past these, a request is refused at once.

    Args:
        max_requests, max_items, max_tokens, max_body_bytes, max_upload_bytes, timeout: As below.

    Attributes:
        max_requests: How many may run or wait at a time.
        max_items: The most texts, pairs, pictures or completions in a request.
        max_tokens: The most tokens of a request's inputs together.
        max_body_bytes: The size of a request to a route that takes only text.
        max_upload_bytes: The size of one that may hold a recording, pictures or tensors. All the
            bodies in the server may have eight times this together.
        timeout: The seconds that a request may take, from its first byte until its answer is sent.
    """

    max_requests: int = 256
    max_items: int = 2048
    max_tokens: int = 300_000
    max_body_bytes: int = 2 << 20
    max_upload_bytes: int = 25 << 20
    timeout: float = 300.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int:
                as_int(getattr(self, field.name), field.name, 1)
        as_number(self.timeout, "timeout", 0.001)
