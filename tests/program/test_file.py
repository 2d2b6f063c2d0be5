"""The .bwx file and the text form. The stored files must open in every later release."""

import contextlib
import random
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from mutations import mutated
from programs import assembled

import blockwright as bw
from blockwright.formats import mapped
from blockwright.program import file
from blockwright.program.operators import BY_NAME, Elementwise, Reduce

STORED = Path(__file__).with_name("version_1.bwx")
WITH_ENTRIES = STORED.with_name("version_2.bwx")
EXPECTED = dict(np.load(STORED.with_suffix(".npz")))
INPUTS = EXPECTED.pop("ids"), EXPECTED.pop("image")

bw.runtime.register_operator("acme.doubled", lambda x: [("float32", x.shape)], lambda x: (2 * x,))


def test_a_version_1_file_gives_what_pytorch_gave():
    program = bw.runtime.load(STORED)
    for run in (program, program.interpret):
        for name, found in run(*INPUTS).items():
            np.testing.assert_allclose(found, EXPECTED[name], atol=1e-4)
    in_integers = bw.runtime.load(STORED.with_name("version_1_int8.bwx"))
    known = np.load(STORED.with_name("version_1_int8.npz"))
    for run in (in_integers, in_integers.interpret):
        np.testing.assert_allclose(run(known["x"])["output_0"], known["y"], atol=0.01)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.01), ("int8", 0.03)]
)
def test_a_file_of_the_second_release_gives_what_pytorch_gave(name, tolerance):
    """It has the operators that the first release lacked."""
    known = np.load(STORED.with_name("release_2.npz"))
    program = bw.runtime.load(STORED.with_name(f"release_2_{name}.bwx"))
    for run in (program, program.interpret):
        for output, found in run(known["x"], known["image"]).items():
            error = np.linalg.norm(found - known[output]) / np.linalg.norm(known[output])
            assert error < tolerance, output


def test_every_kind_of_operator_is_in_a_stored_file():
    mains = [file.read(path) for path in STORED.parent.glob("*.bwx")]
    definitions = [one for main in mains for one in (main, *main.entries.values())]
    classes = {type(node.op) for one in definitions for node in one.graph.all_nodes()}
    assert classes == set(BY_NAME.values()) >= {Elementwise, Reduce}


@pytest.mark.parametrize("name", ["version_2_cascade", "version_2_cascade_by_length"])
def test_a_stored_cascade_gives_what_pytorch_gave(name):
    known = np.load(STORED.with_name(f"{name}.npz"))
    inputs = [known[key] for key in known.files if key != "y"]
    (found,) = bw.runtime.load(STORED.with_stem(name))(*inputs).values()
    np.testing.assert_allclose(found, known["y"], atol=1e-5)


def test_a_version_2_file_in_int4_generates_what_it_did():
    """It is a tiny Llama with a tied table. `logits` are PyTorch's, from its rounded weights."""
    known, generator = np.load(WITH_ENTRIES.with_suffix(".npz")), bw.pipeline(WITH_ENTRIES)
    found = generator.generate([{"role": "user", "content": "Hi"}], max_new_tokens=6)
    assert found.token_ids == known["new_ids"].tolist()
    logits = generator.program(known["ids"], np.ones_like(known["ids"]))["logits"]
    assert np.linalg.norm(logits - known["logits"]) < 0.05 * np.linalg.norm(known["logits"])


def test_the_official_reader_opens_it_and_weights_are_aligned_and_used_in_place():
    text, tensors = file.read_text(STORED)
    with safetensors.safe_open(STORED, "np") as official:
        assert official.metadata()["program"] == text
        for name, tensor in tensors.items():
            assert np.array_equal(official.get_tensor(name), tensor)
            assert tensor.ctypes.data % 64 == 0
            assert not tensor.flags.writeable


def test_the_text_assembles_back_to_the_same_file(tmp_path):
    bw.runtime.load(STORED).save(tmp_path / "first.bwx")
    text, tensors = bw.runtime.load(tmp_path / "first.bwx").disassemble()
    bw.runtime.assemble(text, tensors).save(tmp_path / "second.bwx")
    assert (tmp_path / "first.bwx").read_bytes() == (tmp_path / "second.bwx").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: data + b"x", "after its last tensor"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "tensor .* does not match its checksum"),
        (lambda data: data.replace(b"add(", b"sub(", 1), "program does not match its checksum"),
        (lambda data: data.replace(b'version":"1"', b'version":"3"'), "a newer Blockwright"),
        (lambda data: b"PK\x03\x04" + data, "not a safetensors file"),
        (lambda data: (STORED.parents[1] / "nn/version_1.safetensors").read_bytes(), "export it"),
    ],
)
def test_damage_is_named(change, message, tmp_path):
    (tmp_path / "bad.bwx").write_bytes(change(STORED.read_bytes()))
    with pytest.raises(bw.FormatError, match=f"bad.bwx: .*{message}"):
        bw.runtime.load(tmp_path / "bad.bwx")


def test_mutated_bytes_are_refused_or_change_nothing(tmp_path):
    data, text = STORED.read_bytes(), bw.runtime.load(STORED).disassemble()[0]
    for number, mutant in enumerate([*mutated(data, 300), *mutated(data, 300, within=400)]):
        (path := tmp_path / f"{number}.bwx").write_bytes(mutant)
        with contextlib.suppress(bw.FormatError):
            assert bw.runtime.load(path).disassemble()[0] == text


def test_mutated_programs_with_right_checksums_never_crash_and_match_the_interpreter():
    (text, tensors), rng, ran = file.read_text(STORED), random.Random(0), 0
    text = re.sub(r"  #.*| in \".*?\"", "", text)
    words = re.split(r"([%@]?\w+)", text)
    odd = ["0", "1", "2", "-1", "33", "4000000000", "9223372036854775807", "_", "length", "nan"]
    for _ in range(600):
        edited, changed, at = list(words), dict(tensors), rng.randrange(1, len(words), 2)
        if rng.random() < 0.2:
            name = rng.choice(
                [name for name, tensor in tensors.items() if tensor.dtype.kind in "iu"]
            )
            changed[name] = tensors[name].copy()
            changed[name].flat[rng.randrange(changed[name].size)] = rng.choice([0, 1, 99, 127])
        else:
            alike = [word for word in words[1::2] if word[0] == edited[at][0]]
            edited[at] = rng.choice(odd if edited[at].isdigit() or rng.random() < 0.2 else alike)
        try:
            program = bw.runtime.assemble("".join(edited), changed)
        except bw.FormatError:
            continue
        if text[text.index("test(") :] not in "".join(edited):  # its loop may never end
            continue
        with contextlib.suppress(ValueError):
            found, ran = program(*INPUTS), ran + 1
            for name, wanted in program.interpret(*INPUTS).items():
                if np.isfinite(wanted).all() and np.abs(wanted).max(initial=0) < 1e3:
                    np.testing.assert_allclose(found[name], wanted, atol=1e-2)
    assert ran > 20


NESTED = ["%y = cond(%x)", "then()"] + ["%y = cond(bool(1))", "then()"] * 9


@pytest.mark.parametrize(
    ("input_type", "lines", "message"),
    [
        ("bool[]", NESTED, "nested more than 8"),
        ("bool[]", ["%y = not(%x)"] * 100_001, "the limit is 100,000"),
        ("bool[1, 1, 1, 1, 1, 1, 1, 1, 1]", [], "the limit is 8"),
        ("float32[]", ["%y = expand(%x, shape=[100000, 100000])"], "too large"),
        ("float32[4]", ["%y = slice(%x, axis=0, start=2, count=3)"], "line 4 .* outside axis 0"),
        ("float32[4]", ["%y = reshape(%x, shape=[5])"], "cannot become"),
        ("float32[4]", ["%y = add(%x, %y)"], "not defined"),
    ],
)
def test_limits_and_faults_are_refused_on_load(input_type, lines, message):
    with pytest.raises(bw.FormatError, match=message):
        assembled([f"%x: {input_type}"], lines, ["%y"])


def test_a_request_past_the_arena_is_refused_before_any_memory_is_taken():
    lines = ["%a = expand(%x, shape=[n, n])", "%b = exp(%a)", "%y = matmul(%b, %b)"]
    with pytest.raises(ValueError, match="the limit is 34,359,738,368"):
        assembled(["%x: float32[n]"], lines, ["%y"], sizes="n")(np.ones(80_000, np.float32))


def test_the_mapper_reads_the_official_writer(tmp_path):
    tensors = {"a": np.arange(3, dtype=np.int8), "b": np.ones((2, 0)), "c": np.float32([[1.5]])}
    safetensors.numpy.save_file(tensors, tmp_path / "t")
    np.testing.assert_equal(mapped.read(tmp_path / "t"), (tensors, {}))
