"""Image models, from pictures as people have them, beside transformers' pipelines."""

import io
import json
import shutil

import numpy as np
import pytest
import transformers
from answers import assert_same, parse_lines
from image_models import LABELS, make_picture, save_image_model, save_pictures
from PIL import Image
from saved_models import edit_json

import blockwright as bw
from blockwright.formats import pictures, tf_example, tfrecord


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    return lambda name, **options: save_image_model(tmp_path_factory.mktemp(name), name, **options)


@pytest.fixture(scope="module")
def file(save, export):
    return export(save("ViTForImageClassification"))


@pytest.fixture(scope="module")
def classifier(file):
    return bw.pipeline(file)


@pytest.fixture
def paths(tmp_path):
    return save_pictures(tmp_path / "photos", 7)


def encode(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def source_pipeline(task, folder):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return transformers.pipeline(task, str(folder), image_processor=processor)


@pytest.mark.parametrize("name", ["ViTForImageClassification", "ResNetForImageClassification"])
def test_labels_are_the_pipelines(save, export, paths, name):
    ours = bw.pipeline(export(folder := save(name)))
    theirs, names = source_pipeline("image-classification", folder), list(map(str, paths))
    assert_same(ours(paths), theirs(names))
    for given in (
        names[0],
        paths[0].read_bytes(),
        Image.open(paths[0]),
        np.array(Image.open(paths[0])),
    ):
        assert_same(ours(given, top_k=2), theirs(names[0], top_k=2))
    assert [row[0]["file"] for row in ours(paths[0].parent)] == names


def test_vectors_are_the_pipelines(save, export, paths, succeed):
    ours = bw.pipeline(file := export(folder := save("Dinov2Model")))
    theirs, names = source_pipeline("image-feature-extraction", folder), list(map(str, paths))
    assert_same(ours(names[0]), theirs(names[0]))
    vectors = ours.encode(paths[0].parent)
    np.testing.assert_allclose(vectors, np.concatenate(theirs(names, pool=True)), atol=2e-4)
    records = parse_lines(succeed("run", file, paths[0].parent))
    assert [record["file"] for record in records] == ours.files_in(paths[0].parent)
    assert_same([record["embedding"] for record in records], vectors.tolist())


def test_a_pooler_with_no_weights_is_not_used(save, export, paths):
    folder = save("ViTModel", add_pooling_layer=False)
    states = source_pipeline("image-feature-extraction", folder)(str(paths[0]))
    assert_same(bw.pipeline(export(folder)).encode(paths[0]).tolist(), states[0][0])


def test_rotation_grey_cmyk_and_alpha_are_respected(classifier):
    image, exif = make_picture(1), Image.Exif()
    exif[0x0112] = 6
    grey, holed, whitened = image.convert("L"), image.convert("RGBA"), image.copy()
    holed.paste((9, 9, 9, 0), (0, 0, 12, 12))
    whitened.paste("white", (0, 0, 12, 12))
    for given, meant in [
        (encode(image.transpose(Image.Transpose.ROTATE_90), exif=exif), image),
        (encode(grey), grey.convert("RGB")),
        (encode(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey),
        (encode(image.convert("CMYK"), "TIFF"), image),
        (encode(holed), whitened),
        (np.array(image).transpose(2, 0, 1), image),
    ]:
        assert classifier(given) == classifier(meant)


def test_a_damaged_picture_is_named_and_earlier_results_are_kept(file, paths, fail, tmp_path):
    paths[3].write_bytes(paths[3].read_bytes()[:-200])
    with pytest.raises(bw.FormatError, match=r"03\.JPG"):
        bw.pipeline(file)(paths)
    assert "03.JPG" in fail("run", file, paths[0].parent, "-o", tmp_path / "out.jsonl")
    assert len(parse_lines((tmp_path / "out.jsonl").read_text())) == 3


def test_a_huge_picture_is_refused_before_it_is_decoded(classifier, monkeypatch):
    data = encode(Image.new("1", (9000, 9000)))
    monkeypatch.setattr(Image.Image, "convert", None)
    with pytest.raises(bw.FormatError, match=f"9,000 x 9,000 .* {pictures.MOST_PIXELS:,}"):
        classifier(data[:200])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (b"%!PS-Adobe-3.0", bw.FormatError, "it is no JPEG"),
        (np.zeros((9, 9, 3), np.float32), bw.FormatError, "integers from 0 to 255"),
        (np.zeros((3, 9, 3), np.uint8), bw.FormatError, "which axis"),
        ("https://example.com/a.jpg", ValueError, "is a URL"),
        ("missing.jpg", FileNotFoundError, "missing.jpg"),
        ([3], TypeError, "picture 1 must be"),
        ("", TypeError, "picture 1 must be"),
        (Image.new("RGB", (0, 0)), bw.FormatError, "no pixels"),
    ],
)
def test_what_is_no_picture_is_refused(classifier, given, error, message):
    with pytest.raises(error, match=message):
        classifier(given)


def test_run_reads_pictures_in_every_form(file, classifier, paths, succeed, fail, tmp_path):
    wanted, folder = [row[0] for row in classifier(paths)], paths[0].parent
    (folder / "._00.JPG").write_bytes(b"a resource fork")
    (folder / "list.csv").write_text("\n".join(["filename,note", *(f"{p.name},a" for p in paths)]))
    examples = ({"image/encoded": [p.read_bytes()], "image/format": [b"JPEG"]} for p in paths)
    payloads = map(tf_example.encode, examples)
    (tmp_path / "a.tfrecord").write_bytes(b"".join(map(tfrecord.frame_payload, payloads)))
    np.save(tmp_path / "raw.npy", raw := np.array(Image.open(paths[0]))[None])
    for given, count in [
        (folder, 7),
        (folder / "list.csv", 7),
        (tmp_path / "a.tfrecord", 7),
        (paths[0], 1),
        (tmp_path / "raw.npy", 1),
    ]:
        records = parse_lines(succeed("run", file, given))
        assert_same([{"label": r["label"], "score": r["score"]} for r in records], wanted[:count])
    np.save(tmp_path / "raw.npy", np.resize(raw, (1, 3, 32, 32)).astype(np.float32))
    assert "holds raw pixels" in fail("run", file, tmp_path / "raw.npy")


def test_a_file_without_preprocessing_refuses_pictures(file, paths, fail, tmp_path):
    bw.runtime.load(file)._with_notes(preprocessing=None).save(old := tmp_path / "old.bwx")
    np.save(tmp_path / "raw.npy", np.full((1, 3, 32, 32), 200, np.uint8))
    assert "holds raw pixels" in fail("run", old, tmp_path / "raw.npy")
    assert "does not say how to prepare them" in fail("run", old, paths[0])
    with pytest.raises(ValueError, match="carries no preprocessing"):
        bw.pipeline(old)


def test_a_processor_that_cannot_be_repeated_is_left_out(save, command, tmp_path):
    folder = save("ViTForImageClassification")
    edit_json(folder / "preprocessor_config.json", image_processor_type="LevitImageProcessor")
    edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 32}, crop_size=32)
    status, _, err = command("export", folder, "-o", tmp_path / "model.bwx")
    assert (status, "will take only arrays" in err) == (0, True)


def test_top_1_by_a_table_or_by_folders(file, classifier, paths, succeed, fail, tmp_path):
    numbers = {name: number for number, name in LABELS.items()}
    labels = [numbers[row[0]["label"]] for row in classifier(paths)]
    labels[:2] = [(label + 1) % 6 for label in labels[:2]]
    rows = (f"{path.name},{label}" for path, label in zip(paths, labels, strict=True))
    (paths[0].parent / "labels.csv").write_text("\n".join(["file,label", *rows]))
    for path, label in zip(paths, labels, strict=True):
        (target := tmp_path / "classes" / LABELS[label].split(",")[0]).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, target)
    for data in paths[0].parent, tmp_path / "classes":
        result = json.loads(succeed("evaluate", file, "--data", data, "--json"))
        assert result["quality"][0]["value"] == pytest.approx(5 / 7)
    save_pictures(tmp_path / "classes/unicorn", 1)
    assert "'unicorn' is none of the model's" in fail(
        "evaluate", file, "--data", tmp_path / "classes"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measure", "block"),
    [
        ("ViTForImageClassification", "agreement", "16x4"),
        ("ResNetForImageClassification", "agreement", "16x1"),  # one of 16x4 is 3% of its weights
        ("Dinov2Model", "cosine similarity", "16x4"),
    ],
)
def test_image_models_are_pruned_calibrated_and_exported(
    save, paths, succeed, tmp_path, name, measure, block
):
    data, folder, file = ("--data", paths[0].parent), tmp_path / "out", tmp_path / "model.bwx"
    options = "--block", block, "--recover", "0.2s", "--json"
    result = json.loads(succeed("prune", save(name), *data, "-o", folder, *options))
    assert result["quality"][0]["measure"] == measure
    assert result["sparsity"] == pytest.approx(0.5, abs=0.01)
    assert "Calibrated on 7" in succeed(
        "export", folder, "-o", file, "--activations", "int8", *data
    )
    assert len(parse_lines(succeed("run", file, paths[0].parent))) == 7


def test_an_open_file_is_a_picture(classifier, paths):
    with paths[0].open("rb") as opened:
        assert classifier(opened) == classifier(paths[0])


def test_a_folders_unread_photos_are_mentioned(classifier, paths):
    (paths[0].parent / "IMG_1.HEIC").write_bytes(b"ftypheic")
    with pytest.warns(UserWarning, match="HEIC is not read"):
        assert len(classifier(paths[0].parent)) == len(paths)
