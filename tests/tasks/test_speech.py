"""Whisper from recordings, beside transformers."""

import json
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from answers import parse_lines
from generating_models import export_folder, load_source, save_whisper
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.functional.text import word_error_rate as score_words

import blockwright as bw
from blockwright.formats import sound, subtitles
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.tasks.word_errors import word_error_rate
from blockwright.workflows.export import ExportSettings, run_export
from blockwright.workflows.generating_model import add_speech_defaults


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return export_folder(save_whisper(tmp_path_factory.mktemp("whisper")))


@pytest.fixture(scope="module")
def transcriber(file):
    return bw.pipeline(file)


def chirp(seconds, rate=16_000, start=200):
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (start + 300 * time) * time)).astype(np.float32)


@pytest.mark.parametrize(("seconds", "filters"), [(0.3, 80), (2, 128), (3, 80)])
def test_the_spectrogram_is_that_of_transformers(seconds, filters):
    extractor = transformers.WhisperFeatureExtractor(filters, chunk_length=2)
    samples = chirp(seconds) + np.random.default_rng(0).normal(
        0, 0.01, round(seconds * 16_000)
    ).astype("f")
    wanted = extractor(samples, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(sound.log_mel(samples, filters, 200), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("ending", "rate", "most"),
    [("wav", 8000, 0.01), ("flac", 96_000, 0.01), ("mp3", 44_100, 0.1), ("ogg", 22_050, 0.1)],
)
def test_any_format_and_rate_becomes_one_channel_at_16_khz(tmp_path, ending, rate, most):
    soundfile.write(path := tmp_path / f"a.{ending}", chirp(1, rate)[:, None] * [0.5, 1.5], rate)
    for source in path, path.read_bytes():
        found = sound.read_samples(source)
        assert np.linalg.norm(found - chirp(1)) < most * np.linalg.norm(chirp(1))


@pytest.mark.parametrize(
    "options", [{}, {"language": "de"}, {"language": "fr", "task": "translate"}], ids=str
)
@pytest.mark.parametrize("is_timed", [False, True])
def test_the_tokens_are_those_of_transformers(file, transcriber, options, is_timed):
    (_, model), samples = load_source(file), chirp(1.7)
    features = transformers.WhisperFeatureExtractor(chunk_length=2)(samples, return_tensors="pt")
    steering = {"task": "transcribe", "return_timestamps": is_timed} | options
    wanted = model.generate(features.input_features, force_unique_generate_call=True, **steering)
    openings = transcriber._find_openings(options.get("language"), steering["task"])
    _, found = transcriber._decode_window(samples, openings, is_timed=is_timed)
    assert found == wanted[0, 1:].tolist()


def test_a_long_recording_gets_times_in_order_and_subtitles(file, transcriber, succeed, tmp_path):
    soundfile.write(
        path := tmp_path / "talk.wav", np.r_[chirp(3), np.zeros(70_000), chirp(2)], 16_000
    )
    found = transcriber(path, return_timestamps=True)
    times = [time for chunk in found["chunks"] for time in chunk["timestamp"]]
    assert times == sorted(times)
    assert 7 < times[-1] <= 9.38
    assert found["text"] == "".join(chunk["text"] for chunk in found["chunks"])
    for ending, point in ("srt", ","), ("vtt", "."):
        succeed("run", file, path, "-o", out := tmp_path / f"talk.{ending}")
        cues = re.findall(rf"^00:00:0(\d)[{point}](\d{{3}}) --> ", out.read_text(), re.MULTILINE)
        spoken = [chunk["timestamp"][0] for chunk in found["chunks"] if chunk["text"].strip()]
        assert [float(".".join(cue)) for cue in cues] == spoken


def test_speech_after_the_last_whole_segment_is_heard_again(transcriber, monkeypatch):
    decode, heard = transcriber._decode_window, []

    def stop_early(samples, openings, **options):
        rules, tokens = decode(samples, openings, **options)
        heard.append(len(samples))
        start, end = rules.first_time, rules.first_time + 50
        return rules, [*tokens[:2], start, 70, end, *[end] * (len(heard) == 1)]

    monkeypatch.setattr(transcriber, "_decode_window", stop_early)
    chunks = transcriber(chirp(1.5), return_timestamps=True)["chunks"]
    assert (heard, [chunk["timestamp"] for chunk in chunks]) == ([24_000, 8000], [(0, 1), (1, 1.5)])


def test_a_text_cannot_break_out_of_its_cue():
    chunks = [{"timestamp": (3661.5, 3662), "text": " a\n\n<b> --> c"}]
    wanted = b"WEBVTT\n\n1\n01:01:01.500 --> 01:01:02.000\na &lt;b&gt; --&gt; c\n\n"
    assert b"".join(subtitles.encode(chunks, "vtt")) == wanted
    assert b"".join(subtitles.encode(chunks, "srt")).count(b"-->") == 1


@pytest.mark.parametrize(
    "saved",
    [{"language": "German", "task": "translate"}, {"forced_decoder_ids": [[1, 8], [2, 9]]}],
    ids=str,
)
def test_a_fine_tuned_models_language_and_task_are_the_defaults(file, transcriber, saved):
    tables = {"lang_to_id": {"<|en|>": 7, "<|de|>": 8}, "task_to_id": {"translate": 9}}
    read = add_speech_defaults(GenerationSettings(**tables), SimpleNamespace(**saved))
    defaults = {"default_language": read.default_language, "default_task": read.default_task}
    settings = replace(transcriber._settings, **defaults)
    tuned = bw.pipeline(transcriber.program._with_notes(generation=settings))
    wanted = transcriber(chirp(1), language="de", task="translate", return_language=True)
    assert tuned(chirp(1), return_language=True) == wanted


@pytest.mark.parametrize("ending", ["wav", "ogg"])
def test_a_recording_that_is_cut_short_is_mentioned(tmp_path, ending):
    soundfile.write(path := tmp_path / f"a.{ending}", chirp(20), 16_000)
    with path.open("rb") as opened, warnings.catch_warnings(action="error"):
        assert len(sound.read_samples(opened)) == 320_000
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.warns(UserWarning, match=f"a.{ending} seems to be cut short"):
        assert 0 < len(sound.read_samples(path)) < 300_000


def test_silence_has_no_words(transcriber):
    assert transcriber([np.zeros(40_000, "f"), np.zeros(0, "f")]) == [{"text": ""}] * 2


def test_run_and_evaluate_read_a_folder(file, transcriber, succeed, fail, tmp_path):
    paths = [tmp_path / f"{number}.flac" for number in range(2)]
    for number, path in enumerate(paths):
        soundfile.write(path, chirp(1, start=200 + 900 * number), 16_000)
    texts = [found["text"].strip() for found in transcriber(paths)]
    records = parse_lines(succeed("run", file, tmp_path))
    assert [(r["file"], r["text"]) for r in records] == list(
        zip(map(str, paths), texts, strict=True)
    )
    assert {record["language"] for record in records} <= set(transcriber.languages)
    (tmp_path / "transcripts.csv").write_text("file,text\n0.flac,a film\n1.flac,the story of it")
    result = json.loads(succeed("evaluate", file, "--data", tmp_path, "--json"))
    assert result["quality"][0]["value"] == word_error_rate(texts, ["a film", "the story of it"])
    assert "holds one recording" in fail("run", file, tmp_path, "-o", tmp_path / "all.srt")
    assert "language must be a code" in fail("run", file, paths[0], "--language", "German")
    assert "no language model" in fail("generate", file, "--prompt", "a")
    paths[1].write_bytes(b"not sound")
    assert "1.flac" in fail("run", file, tmp_path, "-o", tmp_path / "out.jsonl")
    assert len(parse_lines((tmp_path / "out.jsonl").read_text())) == 1


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (np.zeros(9, np.int16), "floats from -1 to 1"),
        (np.full(9, 3000.0), "reach 3000"),
        (np.full(9, np.nan), "NaN"),
        ({"raw": np.zeros(9), "sampling_rate": 3}, "rate is 3 Hz"),
        (b"RIFF", "is no WAV"),
    ],
)
def test_what_is_no_recording_is_refused(transcriber, recording, message):
    with pytest.raises(bw.FormatError, match=message):
        transcriber(recording)


_SENTENCES = st.lists(st.sampled_from(["a", "film", "it's", "dull"]), min_size=1, max_size=9)


@settings(derandomize=True, max_examples=50, database=None, deadline=None)
@given(_SENTENCES, _SENTENCES)
def test_the_word_error_rate_is_that_of_torchmetrics_without_case_and_punctuation(found, wanted):
    rate = float(score_words(" ".join(found), " ".join(wanted)))
    assert word_error_rate([", ".join(found).upper()], [" ".join(wanted)]) == pytest.approx(rate)


@pytest.mark.slow
def test_whisper_tiny_writes_what_the_pipeline_does(tmp_path):
    if not (data := os.environ.get("BLOCKWRIGHT_TEST_DATA")):
        pytest.skip("BLOCKWRIGHT_TEST_DATA is not set")
    name, paths = "openai/whisper-tiny", sorted(Path(data, "speech").glob("*.wav"))[:6]
    run_export(ExportSettings(name), file := tmp_path / "whisper.bwx", print)
    ours = bw.pipeline(file)
    theirs = transformers.pipeline(
        "automatic-speech-recognition", name, dtype=torch.float32, num_beams=1
    )
    recordings = list(map(sound.read_samples, paths))
    assert ours(paths[0], return_language=True) == theirs(recordings[0]) | {"language": "en"}
    found, wanted = (
        side(np.concatenate(recordings), return_timestamps=True) for side in (ours, theirs)
    )
    assert found["chunks"][-1]["timestamp"][1] > 35
    assert found["chunks"][:3] == wanted["chunks"][:3]
    assert word_error_rate([found["text"]], [wanted["text"]]) < 0.03


@pytest.mark.slow
def test_it_is_calibrated_on_recordings(file, transcriber, succeed, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", chirp(1), 16_000)
    options = "-o", tmp_path / "a.bwx", "--activations", "int8", "--data", tmp_path, "--json"
    assert json.loads(succeed("export", file.parent, *options))["calibration_items"] == 1
    found, wanted = (
        one(path, return_language=True) for one in (bw.pipeline(options[1]), transcriber)
    )
    assert found["language"] == wanted["language"]
