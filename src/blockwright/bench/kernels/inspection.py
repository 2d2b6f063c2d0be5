"""A CPU kernel's code, and what its inner loop allows, for any target. Nothing is run."""

from dataclasses import asdict
from typing import Any, NamedTuple

from blockwright.cpu import schedule_file
from blockwright.cpu.catalog import KernelRequest
from blockwright.jit import compiler, kernel, listing


class KernelInspection(NamedTuple):
    """What `inspect kernel` shows, for a CPU or a GPU."""

    summary: dict[str, Any]
    summary_lines: list[str]
    listings: dict[str, str]
    """The schedule, the IR and the assembly."""
    exceeded: str | None
    """The resource that the tile needs too much of, if any."""


def inspect_cpu_kernel(request: KernelRequest) -> KernelInspection:
    generator, target = request.kernel(), request.target
    built = kernel.build(generator, target)
    ir = built.finish()
    assembly = compiler.to_assembly(ir, target)
    loop = listing.busiest_loop(assembly)
    share, limit = loop.bound(target)
    fits = built.registers_needed <= target.registers
    summary = {
        "kernel": built.name,
        "isa": target.isa,
        "triple": target.triple,
        "cpu": target.cpu,
        "tile": asdict(generator.tile),
        "registers": target.registers,
        "registers_needed": built.registers_needed,
        "inner_loop": {
            "instructions": len(loop.instructions),
            "fmas": loop.fmas,
            "loads": loop.loads,
            "stores": loop.stores,
            "registers_used": loop.registers,
            "spills": loop.spills,
            "share_of_peak": share,
            "bound_by": limit,
        },
    }
    verdict = "fits" if fits else "exceeds the registers"
    rows = {
        "Kernel": built.name,
        "Target": f"{target.isa} ({target.triple}, {target.cpu})",
        "Tile": f"{verdict}: it keeps {built.registers_needed} of {target.registers} live",
        "Instructions": len(loop.instructions),
        "FMAs": loop.fmas,
        "Loads": loop.loads,
        "Stores": loop.stores,
        "Registers used": loop.registers,
        "Spills": loop.spills,
        "Share of peak": f"at most {share:.0%}, bound by {limit}",
    }
    lines = [f"{name:<16}{value}" for name, value in rows.items()]
    lines[3:3] = "", "Inner loop"
    listings = {"schedule": schedule_file.to_text(generator.tile), "ir": ir, "assembly": assembly}
    return KernelInspection(summary, lines, listings, None if fits else "registers")
