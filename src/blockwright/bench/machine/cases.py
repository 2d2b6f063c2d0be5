"""The names of cases that both we and other tools measure, so that their results meet."""

from typing import Any

from blockwright.bench.results import join_labels

INPUT_TOKENS, OUTPUT_TOKENS, TOTAL_TOKENS = "input tokens", "output tokens", "total tokens"
FIRST_TOKEN, BETWEEN_TOKENS = "first token", "between tokens"
SATURATING_CLIENTS = 256
TOKEN_LENGTHS = (128, 128), (128, 1024), (128, 2048), (500, 2000), (1024, 1024), (2048, 2048)


def describe_product(m: int, n: int, k: int, batch: int = 1) -> dict[str, Any]:
    """The fields of a dense product's result."""
    variant = f"batch {batch}" * (batch > 1)
    if m == n == k:
        return {"variant": variant, "size": m, "size_unit": "cubed"}
    return {"variant": join_labels(f"{m}x{n}x{k}", variant)}


def describe_attention(batch: int, length: int, head_size: int, *, causal: bool) -> dict[str, Any]:
    variant = join_labels(f"batch {batch}", f"head size {head_size}", "causal" * causal)
    return {"variant": variant, "size": length, "size_unit": "tokens"}


def name_lengths(inputs: int, outputs: int) -> str:
    return f"{inputs} in, {outputs} out"


def name_throughput(model: str, *parts: str) -> str:
    """A model goes by the last part of its path, or of its name on the hub."""
    return "/".join(["throughput", model.rstrip("/").rpartition("/")[2], *parts])
