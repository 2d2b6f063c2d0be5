"""Image classifiers beside OpenVINO and ONNX Runtime, in each precision, on one image at a time.

    python benchmarks/image_models.py PHOTOS [MODEL ...]

PHOTOS is a folder of JPEGs. The first 32 calibrate every int8 contender, and the rest are scored.
bfloat16 stands beside OpenVINO's default, which is that on a CPU that has it.
It needs the [peers] extra and Pillow.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

import blockwright as bw
from blockwright.bench import kernel_sampling
from blockwright.bench.models import onnx_peer, openvino_peer
from blockwright.core.units import format_seconds
from blockwright.jit.target import cpu_model

MODELS = "microsoft/resnet-50", "google/vit-base-patch16-224"
CALIBRATION_IMAGES = 32
INPUT = "pixel_values"


def read_images(folder, model_name):
    processor = transformers.AutoImageProcessor.from_pretrained(model_name)
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(paths) <= CALIBRATION_IMAGES:
        raise SystemExit(f"{folder} must hold more than {CALIBRATION_IMAGES} JPEGs")
    return [processor(Image.open(p).convert("RGB"), return_tensors="np")[INPUT] for p in paths]


def quantise_statically(path, calibration):
    """ONNX Runtime's advice for convolutions: fixed ranges, and a scale for each channel."""
    from onnxruntime import quantization

    batches, quantised = iter(calibration), path.with_suffix(".static.onnx")
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(path, quantised, reader, **options)
    return quantised


def make_contenders(model, images, folder):
    """By precision and library, a function from an image to its logits."""
    threads, example = torch.get_num_threads(), {INPUT: torch.from_numpy(images[0])}
    is_transformer = hasattr(model.config, "num_attention_heads")
    calibration = [{INPUT: image} for image in images]

    def ours(activations, data=None):
        path = folder / f"{activations}.bwx"
        bw.export(model, (), path, kwargs=example, activations=activations, data=data)
        program = bw.runtime.load(path, threads=threads)
        return lambda image: program(image)["logits"]

    def onnx_runtime(path):
        run = onnx_peer.load(path, threads)
        return lambda image: run(**{INPUT: image})

    def openvino(path, **options):
        run = openvino_peer.load_for_latency(path, threads, **options)
        return lambda image: run([{INPUT: image}])[0]

    plain = onnx_peer.export(model, example, folder / "model.onnx")
    # With a fixed batch of one, for which OpenVINO compiles faster code.
    library = openvino_peer.import_without_telemetry("openvino")
    converted = library.convert_model(plain, input=[images[0].shape])
    library.save_model(converted, wide := folder / "model.xml", compress_to_fp16=False)
    with onnx_peer.silence():
        narrow = folder / "int8.xml"
        openvino_peer.quantise(wide, calibration, narrow, is_transformer=is_transformer)
        if is_transformer:
            quantised = onnx_peer.quantise(plain, per_channel=True)
        else:
            quantised = quantise_statically(plain, calibration)
    return {
        "float32": {
            "ours": ours("float32"),
            "OpenVINO": openvino(wide, in_float32=True),
            "ONNX Runtime": onnx_runtime(plain),
        },
        "bfloat16": {"ours": ours("bfloat16"), "OpenVINO": openvino(wide)},
        "int8": {
            "ours": ours("int8", images),
            "OpenVINO": openvino(narrow),
            "ONNX Runtime": onnx_runtime(quantised),
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    print(f"On {cpu_model()}, with {torch.get_num_threads()} threads each.")
    for name in arguments.models:
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        images = read_images(arguments.photos, name)
        scored = images[CALIBRATION_IMAGES:]
        with torch.inference_mode():
            wanted = np.array([model(torch.from_numpy(x)).logits.argmax().item() for x in scored])
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            contenders = make_contenders(model, images[:CALIBRATION_IMAGES], Path(folder))
            for precision, runs in contenders.items():
                calls = {library: partial(run, scored[0]) for library, run in runs.items()}
                times = kernel_sampling.measure(calls, rounds=9, seconds=0.15, pause=0.1)
                for library, run in runs.items():
                    line = f"{name}, {precision}, {library}: {format_seconds(times[library])}"
                    line += f", {times[library] / times['ours']:.2f}x ours"
                    if precision != "float32":
                        same = np.mean([run(image).argmax() for image in scored] == wanted)
                        line += f", {same:.1%} of {len(scored)} labels are PyTorch's"
                    print(line, flush=True)


if __name__ == "__main__":
    main()
