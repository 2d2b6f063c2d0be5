"""The integer product made ready to run. The caller vouches for every operand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from blockwright.core.integers import ceil_div
from blockwright.cpu.common.blocking import Blocking
from blockwright.cpu.common.launch import Machine
from blockwright.cpu.conv.windows import WindowGeometry
from blockwright.cpu.integer import tiles
from blockwright.cpu.integer.handover import Handover
from blockwright.cpu.integer.inputs import InputArguments, InputForm
from blockwright.cpu.integer.product import IntegerArguments, IntegerForward
from blockwright.cpu.sparse.launch import SparseCall, SparseLaunch
from blockwright.cpu.sparse.tiles import ForwardTile
from blockwright.jit.call import Argument, Call
from blockwright.jit.scalars import u8
from blockwright.jit.target import cache_bytes

_LEAST_WAITING_TILES = 6  # with fewer, reading the weights again costs more than L2 saves


class IntegerInputs(NamedTuple):
    """How the rows are given. See `InputForm` and `InputArguments`."""

    windows: WindowGeometry[int] | None = None
    rounded: bool = False
    factors: Argument = None
    roundings: Argument = None
    rotation: int = 0


def _choose_tile_and_blocking(call: SparseCall, machine: Machine) -> tuple[ForwardTile, Blocking]:
    strip, block_cols = call.layout.block
    tile = tiles.tile(machine.target, strip, call.rows, block_cols, nibbles=call.storage is u8)
    return tile, tiles.choose_blocking(call.problem(machine.threads), tile.height)


def has_whole_rows(call: SparseCall, machine: Machine) -> bool:
    """Whether each task has all the outputs of its rows, as a `Handover` needs."""
    return len(_choose_tile_and_blocking(call, machine)[1].weight_shares) == 1


def _keep_results_in_cache(blocking: Blocking, outs: int, tile_rows: int) -> Blocking:
    """A panel's results wait for its last group of strips."""
    most = max(cache_bytes(2) // 3 // (4 * outs * tile_rows), _LEAST_WAITING_TILES)
    share = ceil_div(max(blocking.row_shares), tile_rows)
    panel_rows = ceil_div(share, ceil_div(share, most)) * tile_rows
    return blocking._replace(panel_rows=min(panel_rows, blocking.panel_rows))


def forward(
    call: SparseCall,
    activation: str | None,
    machine: Machine,
    sums: Argument,
    inputs: IntegerInputs = IntegerInputs(),  # noqa: B008 (it is immutable)
    handover: Handover = Handover(),  # noqa: B008
    handover_arguments: Sequence[Argument] = (),
) -> Call:
    """A call whose `SparseOperands` are still to be bound. `sums` are of each output's bytes."""
    tile, blocking = _choose_tile_and_blocking(call, machine)
    strips = call.groups.strips if call.groups else call.layout.grid[0]
    form = InputForm(
        inputs.windows is not None, inputs.rounded, inputs.factors is not None, inputs.rotation
    )
    kernel = IntegerForward(call.spec, activation, tile, form, handover, call.rows <= tile.height)
    strips_together = tiles.strips_in_cache(call.problem(machine.threads), strips)
    strips_together = strips if kernel.streams else strips_together
    if handover.needs_whole_rows and strips_together < strips:
        blocking = _keep_results_in_cache(blocking, call.layout.shape[0], tile.height)
    sparse = SparseLaunch(kernel, call, blocking, machine, by_columns=False).call
    extras = [
        *IntegerArguments[Argument](sums, strips_together),
        *InputArguments[Argument](inputs.factors, inputs.roundings),
        *(inputs.windows or [0] * len(WindowGeometry._fields)),
        *handover_arguments,
    ]
    return replace(sparse, arguments=[*sparse.arguments, *extras])
