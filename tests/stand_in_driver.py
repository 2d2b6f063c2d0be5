"""A CUDA driver that runs nothing, under Triton's real compiler, loader and launcher.

CPU tensors stand for the device's. It needs a C compiler, and a process of its own.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

_COUNTING = """
long launches, modules, programs;
int cuLaunchKernelEx(unsigned *grid) { launches++; programs = *grid; return 0; }
int cuModuleLoadData(void **module) { *module = &modules; modules++; return 0; }
int cuCtxGetCurrent(void **context) { *context = &modules; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 << 10; return 0; }
int cuDriverGetVersion(int *value) { *value = 13000; return 0; }
"""
_IDLE = """
cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDevicePrimaryCtxRetain
cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString cuModuleGetFunction cuModuleUnload
cuPointerGetAttribute cuPointerGetAttributes cuStreamIsCapturing
"""


def _load_library(folder):
    source = _COUNTING + "".join(f"int {name}() {{ return 0; }}\n" for name in _IDLE.split())
    library = Path(folder, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    return ctypes.CDLL(str(library))  # Triton then finds it already loaded


def install():
    """Returns the state: `count(name)`, the `uploads` so far, and `stream` and `is_capturing`."""
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from blockwright.gpu.common import device, tables
    from blockwright.ops import devices

    state = SimpleNamespace(uploads=0, stream=0, is_capturing=False)
    state.folder = tempfile.TemporaryDirectory()
    library = _load_library(state.folder.name)
    state.count = lambda name: ctypes.c_long.in_dll(library, name).value
    driver = CudaDriver()
    driver.get_current_device = lambda: -1  # as `Tensor.get_device` gives for the CPU
    driver.get_current_stream = lambda _: state.stream
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    devices.is_on_gpu = device.is_real = lambda _: True
    device.is_capturing = lambda _: state.is_capturing
    upload = tables.DeviceTables.upload

    def counted_upload(*arguments):
        state.uploads += 1
        return upload(*arguments)

    tables.DeviceTables.upload = counted_upload
    return state
