"""A kernel's code, and what its inner loop allows, for any target. Nothing is run."""

from dataclasses import asdict, dataclass
from typing import Any

from blockwright.cpu import schedule_file
from blockwright.cpu.catalog import KernelRequest
from blockwright.jit import compiler, kernel, listing


@dataclass(frozen=True)
class Inspection:
    summary: dict[str, Any]
    schedule: str
    ir: str
    assembly: str

    @property
    def fits(self) -> bool:
        return bool(self.summary["registers_needed"] <= self.summary["registers"])

    @property
    def views(self) -> dict[str, str]:
        return {"schedule": self.schedule, "ir": self.ir, "assembly": self.assembly}

    def lines(self) -> list[str]:
        s, loop = self.summary, self.summary["inner_loop"]
        verdict = "fits" if self.fits else "exceeds the registers"
        rows = {
            "Kernel": s["kernel"],
            "Target": f"{s['isa']} ({s['triple']}, {s['cpu']})",
            "Tile": f"{verdict}: it keeps {s['registers_needed']} of {s['registers']} live",
            "Instructions": loop["instructions"],
            "FMAs": loop["fmas"],
            "Loads": loop["loads"],
            "Stores": loop["stores"],
            "Registers used": loop["registers_used"],
            "Spills": loop["spills"],
            "Share of peak": f"at most {loop['share_of_peak']:.0%}, bound by {loop['bound_by']}",
        }
        lines = [f"{name:<16}{value}" for name, value in rows.items()]
        return [*lines[:3], "", "Inner loop", *lines[3:]]


def inspect(request: KernelRequest) -> Inspection:
    code, target = request.kernel(), request.target
    built = kernel.build(code, target)
    ir = built.finish()
    assembly = compiler.to_assembly(ir, target)
    loop = listing.busiest_loop(assembly)
    share, limit = loop.bound(target)
    summary = {
        "kernel": built.name,
        "isa": target.isa,
        "triple": target.triple,
        "cpu": target.cpu,
        "tile": asdict(code.tile),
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
    return Inspection(summary, schedule_file.to_text(code.tile), ir, assembly)
