"""What the self-test runs, with the most telling first. It imports neither PyTorch nor Triton."""

from collections.abc import Iterator
from typing import Any, NamedTuple

# The other tiles that the tuner may choose, as the changes to a `Choice`.
_OTHER_TILES = (
    {"tile": "other"},
    {"blocking": "larger"},
    {"blocking": "smaller"},
    {"unroll": "more"},
)


class Case(NamedTuple):
    name: str
    function: str
    """Within `blockwright.bench.selftest`, as module:name. It takes a tensor and the settings."""
    dtype: str
    settings: dict[str, Any]
    choice: dict[str, str]


def _case(name: str, function: str, dtype: str = "bfloat16", **settings: Any) -> Case:
    return Case(f"{name}, {dtype}", function, dtype, settings, {})


def _linear(
    block: tuple[int, int], rows: int, size: int, dtype: str = "bfloat16", **options: Any
) -> Case:
    extras = "".join(
        f", {name}" if value is True else f", {name} {value}" for name, value in options.items()
    )
    name = f"linear {block[0]}x{block[1]}, {rows} x {size} x {size}{extras}"
    return _case(name, "checks:linear", dtype, block=block, rows=rows, size=size, **options)


def _attention(
    block: int, length: int, head_dim: int, dtype: str = "bfloat16", **options: bool
) -> Case:
    name = ", ".join(
        [f"attention in blocks of {block}, {length} tokens, head {head_dim}", *options]
    )
    sizes = {"block": block, "length": length, "head_dim": head_dim}
    return _case(name, "checks:attention", dtype, **sizes, **options)


def list_checks(*, is_gpu: bool) -> list[Case]:
    """A CPU gets the same cases at sizes that take it seconds."""
    rows, size, length = (4096, 8192, 4096) if is_gpu else (256, 1024, 512)
    tuned = [
        _linear((128, 128), rows, size),
        _linear((64, 64), rows, size),
        _attention(128, length, 64),
        _attention(128, length, 128),
        _linear((128, 128), 1, size),
    ]
    dense = [
        _case(f"dense {m} x {size // 2} x {size // 2}", "checks:dense", rows=m, size=size // 2)
        for m in (1, 64)
    ]
    dense = [case._replace(choice={"tile": "other"} if is_gpu else {}) for case in dense]
    cases = [
        *tuned,
        *dense,
        _case(f"decoding up to {length} keys", "checks:decoding", length=length),
        _linear((64, 64), rows // 4 + 1, size // 4 + 8, gated=True, activation="gelu"),
        _linear((64, 64), 77, size // 8 + 1, hubs=True),
        _linear((32, 32), rows // 4, size // 4),
        _linear((16, 1), rows // 4, size // 4),
        _linear((16, 1), rows // 4, size // 4, density=0.02),
        _linear((16, 1), 1, size // 4),
        _attention(64, length // 4 - 24, 64, padded=True),
        _attention(64, length // 4, 128, biased=True),
        _case("attention's separate steps", "checks:steps", length=length // 4 - 24),
        *(
            _case(f"convolution {height}x{width}", "checks:convolution", block=(height, width))
            for height, width in ((64, 64), (16, 1))
        ),
        _case("calls from several threads" + " and streams" * is_gpu, "behaviour:streams"),
        *[_case("a CUDA graph whose mask has been freed", "behaviour:graphs")] * is_gpu,
        _case("autocast", "behaviour:autocast"),
        _case("a program", "behaviour:program", "float32"),
    ]
    for dtype in ("float16", "float32"):
        cases += (
            _linear((64, 64), rows // 4, size // 4, dtype),
            _attention(64, length // 4, 64, dtype),
        )
    return cases + list(_with_other_tiles(tuned) if is_gpu else ())


def _with_other_tiles(cases: list[Case]) -> Iterator[Case]:
    """These also compile what the timings' tuning will need, while there are many workers."""
    for choice in _OTHER_TILES:
        change = " ".join(f"{knob}={setting}" for knob, setting in choice.items())
        for case in cases:
            if "tile" not in choice or case.function == "checks:attention":
                yield case._replace(name=f"{case.name}, {change}", choice=choice)


def list_timings(*, is_gpu: bool) -> list[Case]:
    rows, size, length, dtype = (
        (4096, 8192, 4096, "bfloat16") if is_gpu else (128, 1024, 1024, "float32")
    )

    def linear(block: tuple[int, int], rows: int) -> Case:
        name = f"linear {block[0]}x{block[1]}, {rows} x {size} x {size}"
        return _case(name, "timings:linear", dtype, block=block, rows=rows, size=size)

    def attention(head_dim: int) -> Case:
        sizes = {"length": length, "head_dim": head_dim}
        return _case(f"attention, head {head_dim}", "timings:attention", dtype, **sizes)

    def dense(rows: int) -> Case:
        name = f"dense {rows} x {size // 2} x {size // 2}"
        return _case(name, "timings:dense", dtype, rows=rows, size=size // 2)

    return [
        linear((128, 128), rows),
        linear((64, 64), rows),
        linear((128, 128), 1),
        attention(64),
        *map(dense, (1, 16, 64)),
        _case("the host's time", "timings:host_time", dtype),
        _case("decoding", "timings:decoding", dtype, keys=2 * length),
        attention(128),
        linear((16, 1), rows),
        linear((16, 1), 1),
    ]
