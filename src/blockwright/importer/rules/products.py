"""Matrix products."""

from typing import Any

from blockwright.importer.translation import Translation, translates
from blockwright.program.build import products, reductions
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.graph import Value
from blockwright.program.sizes import broadcast, product

_FUSED_ACTIVATIONS = "Relu", "Sigmoid", "Tanh"


def activate(t: Translation, y: Value, activation: str) -> Value:
    """As ONNX Runtime fuses one into a layer."""
    if activation not in ("", *_FUSED_ACTIVATIONS):
        raise UnsupportedError(f"its activation is {activation}")
    return t.apply(activation.lower(), y) if activation else y


def _transpose(t: Translation, x: Value, is_wanted: int) -> Value:
    return t.move_axis(x, -1, -2) if is_wanted and x.type.rank > 1 else x


@translates("MatMul", "com.microsoft.FusedMatMul")
def matmul(t: Translation, a: Value, b: Value, *, alpha: float = 1.0, **flags: int) -> Value:
    if any(flag for name, flag in flags.items() if name not in ("transA", "transB")):
        raise UnsupportedError("it transposes its batches")
    a, b = _transpose(t, a, flags.get("transA", 0)), _transpose(t, b, flags.get("transB", 0))
    return t.apply("mul", products.matmul(t, a, b), alpha)


@translates("Gemm", "com.microsoft.FusedGemm")
def gemm(
    t: Translation,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
) -> Value:
    a, b = _transpose(t, a, transA), _transpose(t, b, transB)
    return activate(t, products.gemm(t, a, b, c or a, alpha, beta if c else 0), activation)


def _spell_out(term: str, rank: int) -> str:
    """Each axis of an ellipsis gets a digit, counted from its end."""
    return term.replace("...", "76543210"[8 - (rank - len(term) + 3) :] if "..." in term else "")


def _arrange(t: Translation, x: Value, labels: str, groups: list[str]) -> Value:
    """With an axis for each group of labels. Those in none are summed over."""
    order = "".join(groups)
    summed = [axis for axis, label in enumerate(labels) if label not in order]
    sizes, left = dict(zip(labels, x.shape, strict=True)), [c for c in labels if c in order]
    x = t.reshape(reductions.reduce(t, "sum", x, summed), [sizes[c] for c in left]) if summed else x
    x = t.transpose(x, [left.index(label) for label in order if label in left])
    return t.reshape(x, [product(sizes.get(label, 1) for label in group) for group in groups])


@translates("Einsum")
def einsum(t: Translation, *operands: Value, equation: str) -> Any:
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = [
        _spell_out(term, x.type.rank) for term, x in zip(left.split(","), operands, strict=True)
    ]
    if any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError("it takes a diagonal")
    used = "".join(terms)
    ellipsis = "".join(sorted(set(filter(str.isdigit, used)), reverse=True))
    once = "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    result = result.replace("...", ellipsis) if arrow else ellipsis + once
    y, labels = operands[0], terms[0]
    for number, (x, term) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        needed, shared = result + "".join(terms[number:]), [c for c in labels if c in term]
        batch, inner = (
            [c for c in shared if c in needed],
            "".join(c for c in shared if c not in needed),
        )
        rows, cols = (
            "".join(c for c in side if c in needed and c not in shared) for side in (labels, term)
        )
        sizes = dict(zip(labels + term, y.shape + x.shape, strict=True))
        a, b = (
            _arrange(t, y, labels, [*batch, rows, inner]),
            _arrange(t, x, term, [*batch, inner, cols]),
        )
        shape = *broadcast(a.shape[:-2], b.shape[:-2]), *(sizes[c] for c in rows + cols)
        y, labels = t.reshape(products.matmul(t, a, b), shape), "".join(batch) + rows + cols
    return _arrange(t, y, labels, list(result))
