import contextlib
import gzip
import hashlib
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from commands import command
from mutations import mutated

from blockwright import FormatError
from blockwright.formats import btf, records, tensors, tf_example, tfrecord

__all__ = ["command"]

SAMPLES = os.environ.get("BLOCKWRIGHT_TEST_SAMPLES")
needs_samples = pytest.mark.skipif(not SAMPLES, reason="BLOCKWRIGHT_TEST_SAMPLES is not set")
TENSORS = {"a": np.int32([[0, 2], [-3, 0]]), "b": np.array(1.5), "c": np.zeros((0, 3), np.uint16)}


def samples(kind):
    expected = json.loads(Path(SAMPLES, kind, "expected.json").read_text())
    return [(Path(SAMPLES, kind, name), contents) for name, contents in expected.items()]


def payloads(data):
    return list(tfrecord.read_payloads(io.BufferedReader(io.BytesIO(data))))


@needs_samples
def test_tfrts_files_read_and_write_back_exactly():
    for path, expected in samples("btf"):
        found = btf.decode(path.read_bytes())
        assert [
            (tensor.dtype.name, list(tensor.shape), tensor.ravel().tolist()) for tensor in found
        ] == [(spec["dtype"], spec["shape"], spec["values"]) for spec in expected]
        assert (b"".join(btf.encode_in_parts(found)) == path.read_bytes()) != (
            "unpadded" in path.name
        )


@needs_samples
def test_public_tfrecord_files():
    for path, expected in samples("tfrecord"):
        found = payloads(path.read_bytes())
        assert [hashlib.sha256(payload).hexdigest() for payload in found] == [
            spec["sha256"] for spec in expected
        ]
        if "example" in path.name:
            first = next(records.read_example_records(path))
            assert (first["x_float"].dtype, first["x_int"].dtype) == (np.float32, np.int64)
        else:
            with pytest.raises(FormatError, match="record 1: it is not a tf"):
                next(records.read_example_records(path))


def test_the_published_checksums_and_a_length_that_looks_like_gzip():
    assert tfrecord.frame_payload(b"") == bytes(8) + bytes.fromhex("29039807d8ea82a2")
    for given in ([bytes(0x8B1F), b""], []):
        data = b"".join(map(tfrecord.frame_payload, given))
        assert payloads(data) == payloads(gzip.compress(data)) == given


def test_examples_agree_with_protobufs_wire_format():
    # One feature, "k", with the unpacked int64s 1 and -1.
    entry = b"\x0a\x01k\x12\x0f\x1a\x0d\x08\x01\x08" + b"\xff" * 9 + b"\x01"
    assert tf_example.decode(b"\x0a\x16\x0a\x14" + entry)["k"].tolist() == [1, -1]
    given = {
        "i": np.array([0, 300, -(2**63)]),
        "f": np.float32([0.5]),
        "é": [b"", b"ab"],
        "none": [],
    }
    np.testing.assert_equal(tf_example.decode(tf_example.encode(given)), given)


def test_coo_is_read_under_either_number_and_checked():
    data = bytearray(b"".join(btf.encode_in_parts([TENSORS["a"]], as_coo=True)))
    for data[25] in (1, 2):
        assert np.array_equal(*btf.decode(bytes(data)), TENSORS["a"])
    data[64] = 2
    with pytest.raises(FormatError, match="tensor 1: an index is outside"):
        btf.decode(bytes(data))


@pytest.mark.parametrize(
    ("kind", "as_coo"), [("npz", False), ("safetensors", False), ("btf", False), ("btf", True)]
)
def test_tensor_files_read_back_and_survive_mutation(kind, as_coo, tmp_path):
    tensors.write(tmp_path / "t", kind, TENSORS, as_coo=as_coo)
    wanted = list(TENSORS.values()) if kind == "btf" else TENSORS
    np.testing.assert_equal(tensors.read(tmp_path / "t", kind), wanted)
    for number, data in enumerate(mutated((tmp_path / "t").read_bytes(), 500)):
        (tmp_path / str(number)).write_bytes(data)
        with contextlib.suppress(FormatError):
            tensors.read(tmp_path / str(number), kind)


def test_mutated_records_give_clean_errors(tmp_path):
    record = {"ids": np.arange(6).reshape(2, 3), "x": np.float32([1, 2]), "text": "fine"}
    whole, path = records.encode_example(record) * 3, tmp_path / "records"
    reframed = map(tfrecord.frame_payload, mutated(payloads(whole)[0], 500))
    for data in (*mutated(whole, 200), *mutated(gzip.compress(whole), 200), *reframed):
        path.write_bytes(data)
        with contextlib.suppress(FormatError):
            list(records.read_example_records(path))
    for data in mutated(records.encode_json(record) * 3, 500):
        path.write_bytes(data)
        with contextlib.suppress(FormatError):
            list(records.read_json_records(path, None))


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.array([{}]))
    with pytest.raises(FormatError, match="Python objects"):
        tensors.read(tmp_path / "t.npz", "npz")


def inspect(command, path):
    status, out, err = command("inspect", path, "--json")
    assert (status, command("inspect", path)[0]) == (0, 0), err
    return json.loads(out)


@needs_samples
def test_inspect_lists_what_real_files_hold(command):
    for path, held in samples("btf"):
        listed = [(one["dtype"], one["shape"]) for one in inspect(command, path)["tensors"]]
        assert listed == [(one["dtype"], one["shape"]) for one in held]
    for path, held in samples("tfrecord"):
        assert inspect(command, path)["records"] == len(held)


def test_inspect_counts_each_feature(command, tmp_path):
    examples = {"x": np.ones(3, np.float32), "id": [b"a"]}, {"x": np.ones(5, np.float32)}
    data = b"".join(tfrecord.frame_payload(tf_example.encode(one)) for one in examples)
    (path := tmp_path / "a.tfrecord").write_bytes(data)
    rows = [tuple(row.values()) for row in inspect(command, path)["features"]]
    assert rows == [("id", "bytes", 1, 1, 1), ("x", "float32", 2, 3, 5)]
    (shard := tmp_path / "train-00000-of-00010").write_bytes(data)
    assert inspect(command, shard)["records"] == 2
    path.write_bytes(data[:-1])
    assert "record 2: the file is truncated" in command("inspect", path)[2]
