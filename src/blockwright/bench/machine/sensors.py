"""Clocks, temperatures, power and health, where they can be read. Nothing is ever set."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from blockwright.bench.results import Finding, Problem

SYS, PROC = Path("/sys"), Path("/proc")

_CPU_SENSORS = "coretemp", "k10temp", "zenpower", "cpu_thermal"
_NVIDIA_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "heat, by software",
    0x40: "heat, by hardware",
    0x80: "power brake",
}

SensorReaders = Mapping[str, Callable[[], Any]]


def _read_numbers(root: Path, pattern: str) -> list[float]:
    return [float(file.read_text()) for file in root.glob(pattern)]


def _cpu_clock() -> float:
    if kilohertz := _read_numbers(SYS, "devices/system/cpu/cpu[0-9]*/cpufreq/scaling_cur_freq"):
        return 1e3 * statistics.mean(kilohertz)
    text = (PROC / "cpuinfo").read_text()
    if " hypervisor" in text:
        raise OSError("a virtual machine gives only the nominal clock")
    lines = (line for line in text.splitlines() if line.startswith("cpu MHz"))
    return 1e6 * statistics.mean(float(line.partition(":")[2]) for line in lines)


def _cpu_temperature() -> float:
    names = SYS.glob("class/hwmon/hwmon*/name")
    chips = [name.parent for name in names if name.read_text().strip() in _CPU_SENSORS]
    return max(reading for chip in chips for reading in _read_numbers(chip, "temp*_input")) / 1e3


def _nvidia_readers(address: str) -> SensorReaders:
    nvml = import_module("pynvml")
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByPciBusId(address)

    def throttles() -> list[str]:
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        return [name for bit, name in _NVIDIA_THROTTLES.items() if bits & bit]

    def errors(error_type: int) -> Any:
        return nvml.nvmlDeviceGetTotalEccErrors(gpu, error_type, nvml.NVML_VOLATILE_ECC)

    return {
        "clock": lambda: 1e6 * nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "temperature": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "power": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1e3,
        "driver": nvml.nvmlSystemGetDriverVersion,
        "link_width": lambda: nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu),
        "full_link_width": lambda: nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu),
        "throttles": throttles,
        "corrected_errors": lambda: errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "uncorrected_errors": lambda: errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    }


def _amd_readers(address: str) -> SensorReaders:
    smi = import_module("amdsmi")
    smi.amdsmi_init()
    gpu = smi.amdsmi_get_processor_handle_from_bdf(address)

    def metric(*names: str) -> int:
        """The first of these that the GPU has. One that it lacks is the text N/A."""
        metrics = smi.amdsmi_get_gpu_metrics_info(gpu)
        return next(metrics[name] for name in names if isinstance(metrics.get(name), int))  # type: ignore[no-any-return]

    def errors(counter: str) -> int:
        return int(smi.amdsmi_get_gpu_total_ecc_count(gpu)[counter])

    return {
        "clock": lambda: 1e6 * metric("current_gfxclk"),
        "temperature": lambda: metric("temperature_hotspot"),
        "power": lambda: metric("current_socket_power", "average_socket_power"),
        "driver": lambda: smi.amdsmi_get_gpu_driver_info(gpu)["driver_version"],
        "link_width": lambda: metric("pcie_link_width"),
        "full_link_width": lambda: int(
            smi.amdsmi_get_pcie_info(gpu)["pcie_static"]["max_pcie_width"]
        ),
        "throttles": lambda: ["an unnamed limit"] if metric("throttle_status") else [],
        "corrected_errors": lambda: errors("correctable_count"),
        "uncorrected_errors": lambda: errors("uncorrectable_count"),
    }


class Sensors:
    """The CPU's, or with a PCI address a GPU's. The vendors' libraries raise their own errors."""

    def __init__(self, address: str = "", *, is_amd: bool = False) -> None:
        self._readers: SensorReaders = {}
        self.unavailable_reason = ""
        if not address:
            self._readers = {"clock": _cpu_clock, "temperature": _cpu_temperature}
            return
        try:
            self._readers = _amd_readers(address) if is_amd else _nvidia_readers(address)
        except Exception as error:
            self.unavailable_reason = f"{'amdsmi' if is_amd else 'NVML'} cannot be used: {error}"

    @classmethod
    def for_device(cls, device: str) -> "Sensors":
        """By address, since the libraries number GPUs differently from PyTorch."""
        if device == "cpu":
            return cls()
        import torch

        gpu: Any = torch.cuda.get_device_properties(device)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        return cls(address, is_amd=bool(torch.version.hip))

    def read(self, *names: str) -> dict[str, Any]:
        """These, or all. What cannot be read is left out."""
        readings = {}
        for name in names or self._readers:
            with suppress(Exception):
                readings[name] = self._readers[name]()
        return readings


def compare_health(device: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[Finding]:
    for severity in ("corrected", "uncorrected"):
        name = f"{severity}_errors"
        if name in before and (new_errors := after.get(name, 0) - before[name]) > 0:
            reason = f"{new_errors} {severity} ECC errors arose during the run"
            problem = Problem("health", "wrong", reason, device=device)
            yield problem if severity == "uncorrected" else f"{device}: {reason}."
    if before.get("uncorrected_errors"):
        yield f"{device} had {before['uncorrected_errors']} uncorrected ECC errors before the run."
    widths = [readings["link_width"] for readings in (before, after) if "link_width" in readings]
    if widths and min(widths) < (full := after.get("full_link_width", max(widths))):
        yield f"{device}'s PCIe link was x{min(widths)}, and can be x{full}."
    if throttles := sorted({*before.get("throttles", ()), *after.get("throttles", ())}):
        yield f"{device} was throttled by: {'; '.join(throttles)}."
