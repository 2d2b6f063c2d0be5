"""Small graphs in ONNX's text form: sizes that vary, bodies, and what is refused."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import blockwright as bw


def parse(text, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "acme": 1]> g {text}'
    )


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) a = Gather(s, one) b = Add(a, one) c = Div(b, two) y = Slice(x, one, c, one)",
        "s = Shape<start=1>(x) a = Neg(s) b = Mod(a, three)"
        " p = Concat<axis=0>(one, one, b, b) y = Pad(x, p)",
        'p = Concat<axis=0>(one, one, one, one) y = Pad<mode="edge">(x, p)',
        "s = Shape(x) e = Equal(s, minus) w = Where(e, one, s) y = Expand(half, w)",
        "s = Shape<end=1>(x) p = Concat<axis=0>(minus, s) y = Reshape(x, p)",
        "s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) c = Ceil(h)"
        " n = Cast<to=7>(c) y = Tile(x, n)",
        "s = Shape<start=1>(x) l = Less(s, three) k = Where(l, one, two) y, i = TopK(x, k)",
        "n = Size(x) z = Constant<value_int=1>() t = Constant<value_int=2>()"
        " r = Range(z, n, t) y = Cast<to=1>(r)",
        "b = Constant<value_ints=[-9223372036854775807]>() y = Slice(x, minus, b, one, minus)",
        "m = ReduceSum(x) c = Less(m, half)"
        " y = If(c) <then_branch = a () => (float[n, m] p) { p = Neg(x) },"
        " else_branch = b () => (float[n, m] q) { s = Shape(x) o = Expand(half, s)"
        " q = Add(x, o) }>",
        "z = ReduceSum<keepdims=0>(x, one) e, y = Scan<num_scan_inputs=1, scan_input_axes=[0],"
        " body = b (float[n] s, float[m] r)"
        " => (float[n] t, float[m] o) { q = ReduceSum(r) t = Add(s, q) o = Mul(r, half) }>(z, x)",
    ],
)
def test_sizes_that_vary_follow_the_reference(body):
    stored = "int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[1] minus = {-1}"
    model = parse(
        f"(float[n, m] x) => (float[?, ?] y) <{stored}, float half = {{0.5}}> {{ {body} }}"
    )
    program, rng = bw.from_onnx(model), np.random.default_rng(0)
    for shape in (1, 1), (2, 7), (5, 2), (3, 6):
        x = rng.normal(size=shape).astype(np.float32)
        (wanted,) = ReferenceEvaluator(model).run(None, {"x": x})
        np.testing.assert_allclose(program(x)["y"], wanted, atol=1e-6, strict=True)


def test_a_loop_ends_by_its_condition():
    body = "b (int64 i, bool c, float s) => (bool d, float t) { t = Add(s, s) d = Less(t, limit) }"
    loop = f'y = Loop<body = {body}>("", go, x)'
    graph = f"(float x, float limit) => (float y) <bool go = {{1}}> {{ {loop} }}"
    assert bw.from_onnx(parse(graph))(np.float32(3), np.float32(100))["y"] == 192


def test_everything_unsupported_is_listed_at_once():
    body = (
        "a = NonZero(x) b = acme.Swirl(a) c = Det(x) d = Det(x) s = Cast<to=7>(x) y = Reshape(x, s)"
    )
    outputs = "float[?] y, float[?] b, float c, float d"
    with pytest.raises(ValueError, match="cannot be imported") as caught:
        bw.from_onnx(parse(f"(float[2, 2] x) => ({outputs}) {{ {body} }}"))
    listed = str(caught.value).splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["NonZero", "acme.Swirl", "Det", "Reshape"]
    assert "its shape depends on the data" in listed[3]


def test_an_unknown_attribute_is_never_ignored():
    with pytest.raises(ValueError, match=r"Sigmoid .*sharpness"):
        bw.from_onnx(parse("(float[2] x) => (float[2] y) { y = Sigmoid<sharpness=2>(x) }"))


def test_a_registered_operator_is_imported():
    bw.runtime.register_operator("acme.Roll", lambda x, by: x, lambda x, by: np.roll(x, by, -1))
    program = bw.from_onnx(parse("(float[n, 3] x) => (float[n, 3] y) { y = acme.Roll<by=1>(x) }"))
    assert program([[1, 2, 3]])["y"].tolist() == [[3, 1, 2]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an ONNX file"),
        (b"a text, and no graph", "not an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (parse("(float[2] x) => (float[2] y) { y = Neg(x) }", 9).SerializeToString(), "opset is 9"),
        (
            parse("(float[2] x) => (float[2] y) { y = Neg(z) }").SerializeToString(),
            "nothing gives 'z'",
        ),
    ],
)
def test_a_damaged_file_is_named(tmp_path, data, message):
    (tmp_path / "bad.onnx").write_bytes(data)
    with pytest.raises(bw.FormatError, match=f"bad.onnx.*{message}"):
        bw.from_onnx(tmp_path / "bad.onnx")


def test_external_data_stays_in_the_graphs_folder(tmp_path):
    model = parse("(float[1] x) => (float[1] y) <float[1] w = {1}> { y = Add(x, w) }")
    (weight,) = model.graph.initializer
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="../weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(bw.FormatError, match="in or below the graph's folder"):
        bw.from_onnx(tmp_path / "model.onnx")
