"""C programs that link a whole model: on this CPU, and on AArch64 under emulation."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from emulation import require_tools
from generating_models import export_folder
from programs import COUNT_DOWN, assembled, exported
from torch import nn

import blockwright as bw

STRICT = "-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"
LIBRARIES = "-lm", "-pthread"
PLATFORMS = {
    "host": (["gcc"], []),
    "neon": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64", "-cpu", "cortex-a53"]),
}
CANNOT_READ, WRONG_FILE, WRONG_CPU, WRONG_SHAPE, BAD_VALUE = range(2, 7)


class Library:
    def __init__(self, command, folder, file, shapes, target="host"):
        compiler, self.emulator = PLATFORMS.get(target, PLATFORMS["host"])
        if self.emulator:
            require_tools()
        self.folder, self.file = folder, folder / "model.bwx"
        if file != self.file:
            shutil.copyfile(file, self.file)
        self.program = program = bw.runtime.load(self.file, threads=2)
        flags = [*(f"--shape={shape}" for shape in shapes), f"--target={target}", "--threads=2"]
        status, _, err = command("compile", "program", self.file, *flags, "-o", folder)
        assert status == 0, err
        call = [f"sizes[{n}]" for n in range(len(program._definition.ranges))]
        call += [f"arrays[{n}]" for n in range(len(program.inputs) + len(program.outputs))]
        options = "-std=c99", f"-DCALL={','.join(call)}", "-Wl,--wrap=malloc,--wrap=calloc", "-I."
        driver = Path(__file__).with_name("library_driver.c")
        self.build(*compiler, *options, driver, "model.o")

    def build(self, *command):
        subprocess.run([*command, *STRICT, *LIBRARIES], cwd=self.folder, check=True)

    def run(self, *inputs, file=None):
        """The outputs, or the status."""
        definition = self.program._definition
        sizes = definition.sizes_for([array.shape for array in inputs])
        types = [given.bind_sizes(sizes) for given in definition.outputs.values()]
        outputs = [np.zeros(given.dims, given.dtype) for given in types]
        data = b"".join(np.int64(x.nbytes).tobytes() + x.tobytes() for x in (*inputs, *outputs))
        numbers = (str(sizes[name]) for name in definition.ranges)
        command = [*self.emulator, self.folder / "a.out", file or self.file, *numbers]
        done = subprocess.run(command, input=data, capture_output=True, timeout=120)
        assert done.returncode >= 0, done.stderr
        first, found = sum(array.nbytes for array in inputs), []
        for like in () if done.returncode else outputs:
            found.append(
                np.frombuffer(done.stdout, like.dtype, like.size, first).reshape(like.shape)
            )
            first += like.nbytes
        return done.returncode or found

    def assert_agrees(self, *inputs, tolerance=0):
        for found, wanted in zip(self.run(*inputs), self.program(*inputs).values(), strict=True):
            np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max())


def make_tokens(length, *real):
    mask = (np.arange(length) < np.array(real)[:, None]).astype(np.int64)
    return np.random.default_rng(0).integers(5, 99, mask.shape) * mask, mask, mask * 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "activations", "target"),
    [
        ("BertModel", "int8", "host"),
        ("BertForTokenClassification", "float32", "host"),
        pytest.param("BertModel", "float32", "neon", marks=pytest.mark.slow),
        pytest.param("BertForTokenClassification", "int8", "neon", marks=pytest.mark.slow),
    ],
)
def test_a_text_model_gives_the_bits_that_python_does(
    command, tiny_model, tmp_path, name, activations, target
):
    file = export_folder(tiny_model(name, 2), activations=activations)
    library = Library(command, tmp_path, file, ["input_ids=1x24", "input_ids=3x13"], target)
    assert library.program.skips_padding
    # Python runs on this CPU, whose vectors sum in another order than Arm's.
    tolerance = 0 if target == "host" else {"int8": 0.02, "float32": 1e-5}[activations]
    on_the_left = [array[:, ::-1].copy() for array in make_tokens(13, 13, 4, 9)]
    for sizes in ((24, 24), (24, 1), (24, 7), (13, 13, 13, 13), (13, 2, 13, 5), (13, 12, 12, 11)):
        library.assert_agrees(*make_tokens(*sizes), tolerance=tolerance)
    library.assert_agrees(*on_the_left, tolerance=tolerance)
    ids, *rest = make_tokens(24, 24)
    assert library.run(ids + 10**6, *rest) == BAD_VALUE
    assert library.run(*make_tokens(13, 13)) == WRONG_SHAPE


def make_network():
    torch.manual_seed(0)
    head = bw.sparsify(nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 64)), 0.5)
    return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), head).eval()


@pytest.fixture(scope="module")
def network_file(tmp_path_factory):
    exported(folder := tmp_path_factory.mktemp("network"), make_network(), torch.randn(2, 32, 4, 4))
    return folder / "model.bwx"


PICTURES = np.random.default_rng(0).normal(size=(40, 32, 4, 4)).astype(np.float32)


@pytest.mark.parametrize("target", PLATFORMS)
def test_a_sparse_network_agrees_with_float64(command, network_file, tmp_path, target):
    library = Library(command, tmp_path, network_file, ["40x32x4x4", "1x32x4x4"], target)
    wanted = make_network().double()(torch.from_numpy(PICTURES).double()).detach().numpy()
    for rows in (1, 40):
        np.testing.assert_allclose(library.run(PICTURES[:rows])[0], wanted[:rows], atol=1e-5)
    if target == "host":
        library.assert_agrees(PICTURES)


def test_another_file_is_refused(command, network_file, tmp_path):
    library = Library(command, tmp_path, network_file, ["1x32x4x4"])
    data, other = network_file.read_bytes(), tmp_path / "other.bwx"
    for changed in (b"", data[:-1], data[:-1] + bytes([data[-1] ^ 128]), b"x" + data[1:]):
        other.write_bytes(changed)
        assert library.run(PICTURES[:1], file=other) == WRONG_FILE
    assert library.run(PICTURES[:1], file=tmp_path) == WRONG_FILE
    assert library.run(PICTURES[:1], file=tmp_path / "absent") == CANNOT_READ


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it links x86 code")
def test_a_cpu_without_the_features_is_refused(command, network_file, tmp_path):
    require_tools()
    library = Library(command, tmp_path, network_file, ["1x32x4x4"], "avx2")
    library.emulator = ["qemu-x86_64", "-cpu", "Nehalem"]
    assert library.run(PICTURES[:1]) == WRONG_CPU
    library.emulator = ["qemu-x86_64", "-cpu", "Haswell"]
    library.assert_agrees(PICTURES[:1], tolerance=1e-5)


def test_the_example_is_cpp_too_and_two_libraries_link_together(command, tmp_path):
    program = assembled(["%n: int64[]"], COUNT_DOWN, ["%left"])
    program.save(file := tmp_path / "model.bwx")
    library = Library(command, tmp_path, file, [])
    assert library.run(np.array(5)) == [0]
    program.save(other := tmp_path / "2 * $x.bwx")
    status, out, _ = command("compile", "program", other, "-o", tmp_path)
    assert (status, Path(out.split()[0]).name) == (0, "model_2____x.o")
    library.build("g++", "-include", "model.h", "example.c", "model.o", "model_2____x.o")
    assert subprocess.check_output([tmp_path / "a.out", other], text=True) == "out_left: 0\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "no --shape gives the size batch"),
        (["--shape", "pixels=1x32x4x4"], "an input's name"),
        (["--shape", "1x32x4"], "4 dimensions"),
        (["--shape", "0x32x4x4"], "out of range"),
        (["--shape", "1x32x4x4", "--storage", "int8"], "takes only"),
    ],
)
def test_bad_options_write_nothing(command, network_file, tmp_path, options, words):
    status, _, err = command("compile", "program", network_file, *options, "-o", tmp_path / "out")
    assert (status, words in err, list(tmp_path.iterdir())) == (2, True, []), err


def test_a_product_that_threads_share_by_its_depth(command, tmp_path):
    a, b = torch.randn(64, 4096), torch.randn(4096, 64)
    exported(tmp_path, lambda a, b: a @ b, a, b, dynamic_shapes=[{}, {}])
    Library(command, tmp_path, tmp_path / "model.bwx", []).assert_agrees(a.numpy(), b.numpy())
