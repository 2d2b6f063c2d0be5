import os
import sys
from dataclasses import replace

import numpy_products
import processes
import pytest

from blockwright.jit import cache, target

PRODUCT = f"""
import sys
sys.path.append({os.path.dirname(numpy_products.__file__)!r})
import numpy as np
import blockwright as bw
import numpy_products

layout = bw.patterns.dense((16, 4), (16, 1))
print(numpy_products.linear(np.ones(4, "f"), np.ones((4, 16, 1), "f"), layout).sum())
assert "torch" not in sys.modules
"""


def multiply(folder, **environment):
    out, err = processes.run(
        PRODUCT, **{"BLOCKWRIGHT_CACHE_DIR": folder, "BLOCKWRIGHT_DEBUG": 1} | environment
    )
    assert out == "64.0\n"
    return err


def test_a_second_process_compiles_nothing(tmp_path):
    assert "compiled" in multiply(tmp_path)
    report = multiply(tmp_path)
    assert "loaded from the cache" in report
    assert "compiled" not in report


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:]],
    ids=["cut", "empty", "flipped"],
)
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    multiply(tmp_path)
    for cache_file in tmp_path.iterdir():
        cache_file.write_bytes(damage(cache_file.read_bytes()))
    assert "loaded" not in multiply(tmp_path)
    assert "compiled" not in multiply(tmp_path)


def test_entries_that_were_swapped_or_are_not_files_are_misses(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKWRIGHT_CACHE_DIR", str(tmp_path))
    cache.write("a", b"code")
    assert cache.read("a") == b"code"
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "c").mkdir()
    os.mkfifo(tmp_path / "d")
    assert [cache.read(name) for name in "abcd"] == [None] * 4
    for name in "cd":
        cache.write(name, b"code")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "c", "d"]


def test_concurrent_writers_leave_whole_entries(tmp_path):
    writers = [processes.start(PRODUCT, BLOCKWRIGHT_CACHE_DIR=tmp_path) for _ in range(4)]
    assert [processes.finish(writer)[0] for writer in writers] == ["64.0\n"] * 4
    assert {cache_file.suffix for cache_file in tmp_path.iterdir()} == {".kernel"}
    assert "compiled" not in multiply(tmp_path)


def test_a_home_that_cannot_be_written(tmp_path):
    # A file in the way stops even root.
    (tmp_path / "home").touch()
    for _ in range(2):
        assert "loaded" not in multiply("", HOME=tmp_path / "home", XDG_CACHE_HOME="")


def test_the_key_covers_sources_specialisation_cpu_and_llvm(monkeypatch):
    host = target.host()
    names = {
        cache.entry_name("k", "a", host),
        cache.entry_name("k", "b", host),
        cache.entry_name("k", "a", replace(host, features=host.features + ",+new")),
    }
    for name, value in (("LLVM_VERSION", "1.0"), ("sources_digest", lambda *_: "edited")):
        monkeypatch.setattr(cache, name, value)
        names.add(cache.entry_name("k", "a", host))
    assert len(names) == 5


@pytest.mark.parametrize("package", ["jit", "cpu", "cpu/family"])
def test_editing_a_source_changes_the_digest(package, tmp_path, monkeypatch):
    for name in ("jit", "cpu", "cpu/family"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.py").write_text("old")
    monkeypatch.setattr(cache.resources, "files", lambda _: tmp_path)
    before = cache.sources_digest.__wrapped__("jit", "cpu")
    (tmp_path / package / "a.py").write_text("new")
    assert cache.sources_digest.__wrapped__("jit", "cpu") != before


def test_the_digest_covers_every_package_that_kernels_import():
    out, _ = processes.run("""
        import importlib, pkgutil, sys
        from blockwright import cpu

        for module in pkgutil.walk_packages(cpu.__path__, "blockwright.cpu."):
            importlib.import_module(module.name)
        print(*(name.split(".")[1] for name in sys.modules if name.startswith("blockwright.")))
    """)
    assert set(out.split()) <= {*cache.KERNEL_PACKAGES}


def test_debug_levels_add_timings_then_ir_then_assembly(tmp_path):
    signs = " in ", "define void @matvec", ".globl"
    for level in range(4):
        report = multiply(tmp_path, BLOCKWRIGHT_DEBUG=level)
        assert [sign in report for sign in signs] == [level > i for i in range(3)]


@pytest.mark.parametrize("isa", target.BASELINES)
def test_the_isa_can_be_overridden(isa, tmp_path):
    assert f"matvec_f32_16x1_plain_{isa} " in multiply(tmp_path, BLOCKWRIGHT_ISA=isa)


@pytest.mark.parametrize("variable", ["BLOCKWRIGHT_ISA", "BLOCKWRIGHT_DEBUG"])
def test_a_wrong_setting_is_named(variable, tmp_path):
    with pytest.raises(AssertionError, match=f"ValueError: {variable} must be .* got 'fast'"):
        multiply(tmp_path, **{variable: "fast"})


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts mappings")
def test_a_kernel_loads_when_the_only_free_pages_are_far_apart():
    out, _ = processes.run("""
        import ctypes, mmap
        from blockwright.jit import compiler, target

        ir = '''
            @numbers = private constant [2 x i64] [i64 7, i64 8]
            define i64 @pick(i64 %i) nounwind {
              %at = getelementptr i64, ptr @numbers, i64 %i
              %number = load i64, ptr %at
              ret i64 %number
            }
        '''
        code, libc = compiler.to_object(ir, target.host()), ctypes.CDLL(None)
        compiler.link(code, "pick")
        libc.mmap.restype, word = ctypes.c_void_p, ctypes.c_size_t

        def reserve(size):
            return libc.mmap(None, word(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, word(0))

        gap = 3 << 30
        start = reserve(9 * gap)
        while reserve(mmap.PAGESIZE) > start:
            pass
        for hole in range(1, 9):
            libc.munmap(word(start + hole * gap), word(mmap.PAGESIZE))
        print(ctypes.CFUNCTYPE(word, word)(compiler.link(code, "pick"))(1))
    """)
    assert out == "8\n"
