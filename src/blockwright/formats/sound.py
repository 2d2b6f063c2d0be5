"""Reading a recording as one channel at 16 kHz, and the log-mel spectrogram that Whisper takes."""

import functools
import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.extras import require
from blockwright.formats.listings import FileKind

FEATURES = "input_features"
"""The name of a speech model's input."""
RECORDINGS = FileKind(
    "recording", (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus"), "transcripts.csv"
)
RATE, HOP = 16_000, 160
MOST_HOURS = 6

_FRAME = 400
_BLOCK_FRAMES = 1 << 18
# In libsndfile's log. A WAV that was written to a pipe claims about 2 or 4 GB, and is whole.
_CUT_SHORT = re.compile(r"^data : \d{1,9} \(should be|lacks an end-of-stream", re.MULTILINE)
_RATES = range(1000, 768_001)
# Slaney's scale is linear up to this frequency, which is this many mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def _check_length(frames: int, rate: int, most_hours: int) -> None:
    if rate not in _RATES:
        raise ValueError(
            f"its rate is {rate!r} Hz, and must be from {_RATES[0]:,} to {_RATES[-1]:,}"
        )
    if frames > most_hours * 3600 * rate:
        raise ValueError(
            f"it lasts {frames / rate / 3600:.1f} hours, and the limit is {most_hours}"
        )


def _resample(blocks: Iterable[np.ndarray], rate: int) -> np.ndarray:
    """From blocks of [frame, channel]."""
    parts = (block.mean(1, np.float32) for block in blocks)
    if rate != RATE:
        stream = require("soxr", extra="audio", purpose="reading sound").ResampleStream(
            rate, RATE, 1
        )
        resampled = list(map(stream.resample_chunk, parts))
        parts = (
            part for part in [*resampled, stream.resample_chunk(np.zeros(0, np.float32), True)]
        )
    samples = np.concatenate([np.zeros(0, np.float32), *parts])
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or infinity")
    return samples


def _read_blocks(file: Any, most_hours: int) -> Iterator[np.ndarray]:
    """A file's header may give any length, so the blocks are counted too."""
    frames = 0
    while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
        _check_length(frames := frames + len(block), file.samplerate, most_hours)
        yield block


def _read_file(source: Any, most_hours: int) -> np.ndarray:
    soundfile = require("soundfile", extra="audio", purpose="reading sound")
    with ExitStack() as stack:
        is_path = isinstance(source, str | os.PathLike)
        opened = stack.enter_context(open(source, "rb")) if is_path else io.BytesIO(source)
        try:
            file = stack.enter_context(soundfile.SoundFile(opened))
            _check_length(0, file.samplerate, most_hours)
            samples = _resample(_read_blocks(file, most_hours), file.samplerate)
            if _CUT_SHORT.search(file.extra_info):
                name, seconds = source if is_path else "a recording", len(samples) / RATE
                warnings.warn(f"{name} seems to be cut short, at {seconds:.1f} s", stacklevel=2)
            return samples
        except soundfile.LibsndfileError as error:
            raise ValueError(
                f"it is damaged, or is no WAV, FLAC, MP3 or OGG file ({error.error_string})"
            ) from None


def _read_array(samples: Any, rate: Any) -> np.ndarray:
    if not isinstance(samples, np.ndarray) or samples.dtype.kind != "f" or samples.ndim != 1:
        raise ValueError("an array of samples must be one channel of floats from -1 to 1")
    _check_length(len(samples), rate, MOST_HOURS)
    if np.abs(samples).max(initial=0) > 8:
        raise ValueError(f"its samples must be from -1 to 1, but reach {np.abs(samples).max():g}")
    return _resample([samples[:, None]], rate)


def is_recording(given: Any) -> bool:
    return isinstance(given, str | bytes | os.PathLike | np.ndarray | Mapping | io.IOBase)


def read_samples(source: Any, most_hours: int = MOST_HOURS) -> np.ndarray:
    """From a path, a file's bytes, an array at 16 kHz, or a dict with an array and its rate."""
    if not is_recording(source):
        raise TypeError(
            f"a recording must be a path, bytes, an array or a dict, got {type(source).__name__}"
        )
    source = source.read() if isinstance(source, io.IOBase) else source
    try:
        if isinstance(source, Mapping):
            return _read_array(source.get("raw", source.get("array")), source.get("sampling_rate"))
        return (
            _read_array(source, RATE)
            if isinstance(source, np.ndarray)
            else _read_file(source, most_hours)
        )
    except ValueError as error:
        name = f" {os.fspath(source)}" if isinstance(source, str | os.PathLike) else ""
        raise FormatError(f"cannot read the recording{name}: {error}") from None


@functools.cache
def _mel_filters(count: int) -> np.ndarray:
    """[filter, frequency]: triangles of equal area."""
    mels = np.linspace(0, _KNEE_MELS + np.log(RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, count + 2)
    above = _KNEE_HERTZ * np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    edges = np.where(mels < _KNEE_MELS, mels * _KNEE_HERTZ / _KNEE_MELS, above)[:, None]
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(_FRAME, 1 / RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


def log_mel(samples: np.ndarray, filters: int, frames: int) -> np.ndarray:
    """[filter, frame], of the first samples, with silence after them."""
    heard = min(len(samples) // HOP + 3, frames)  # the later frames are all silence
    padded = np.pad(
        np.pad(samples[: frames * HOP], (0, max(frames * HOP - len(samples), 0))),
        _FRAME // 2,
        "reflect",
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::HOP][:heard]
    spectrum = np.fft.rfft(windows * np.hanning(_FRAME + 1)[:-1].astype(np.float32))
    power = np.zeros((filters, frames), np.float32)
    # A BLAS product would leave its threads spinning on the cores that the encoder needs next.
    power[:, :heard] = np.einsum(
        "mf,tf->mt", _mel_filters(filters), spectrum.real**2 + spectrum.imag**2
    )
    logs = np.log10(power.clip(1e-10))
    return np.asarray((logs.clip(logs.max() - 8) + 4) / 4)
