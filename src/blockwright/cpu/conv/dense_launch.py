"""A dense convolution made ready to run. The caller vouches for every operand."""

import math
from collections.abc import Sequence

from blockwright.core.integers import ceil_div, round_up
from blockwright.cpu.common.blocking import threads_for
from blockwright.cpu.common.launch import Machine, lay_out_scratch
from blockwright.cpu.common.view import View
from blockwright.cpu.conv import winograd
from blockwright.cpu.conv.dense import ConvCall, Convolve
from blockwright.cpu.conv.tiles import conv_tile
from blockwright.cpu.conv.windows import describe_windows
from blockwright.cpu.conv.winograd import FramedImages, WinogradConvolve, WinogradPlan
from blockwright.jit.call import SCRATCH, Argument, Call
from blockwright.jit.scalars import Scalar, f32
from blockwright.jit.target import cache_bytes
from blockwright.weights.blocks import STRIP

_TASKS_PER_THREAD = 8
# With fewer patches in an image, reading the larger weights takes longer than it saves.
_LEAST_PATCHES = 9
_LEAST_CHANNELS = 32
_MOST_TRANSFORMED_BYTES = 16 << 20
_LEAST_TASK_PATCHES = 16


def direct(
    windows: View,
    outs: int,
    stored: Scalar,
    activation: str | None,
    operands: Sequence[Argument],
    machine: Machine,
) -> Call:
    """`operands` are the addresses of a `ConvCall`."""
    pixels, strips = math.prod(windows.shape[:3]), ceil_div(outs, STRIP)
    tile = conv_tile(machine.target, f32, pixels)
    threads = threads_for(math.prod(windows.shape) * strips * STRIP, machine.threads)
    parts = ceil_div(_TASKS_PER_THREAD * threads, strips) if threads > 1 else 1
    task_pixels = round_up(ceil_div(pixels, parts), tile.height)
    tasks = strips * ceil_div(pixels, task_pixels)
    header = machine.load_kernel(Convolve(stored, activation, tile), tasks, threads)
    call = ConvCall[Argument]._make((pixels, task_pixels, outs, *operands))
    return Call(header, [*call, *describe_windows(windows)])


def winograd_sides(channels: int, outs: int) -> list[int]:
    """The sides of the patches that suit a weight, with the largest first."""
    if channels % winograd.CHANNEL_MULTIPLE or min(channels, outs) < _LEAST_CHANNELS:
        return []
    most_points = _MOST_TRANSFORMED_BYTES // (channels * outs * f32.size)
    return [side for side in winograd.PATCH_SIDES if winograd.count_points(side) <= most_points]


def choose_winograd_side(height: int, width: int, channels: int, outs: int) -> int | None:
    """For a result of this size. The batch plays no part, so an image's result never sees it."""
    for side in winograd_sides(channels, outs):
        patches = winograd.count_patches(side, height, width)
        if patches >= _LEAST_PATCHES and 2 * height * width > patches * side**2:
            return side
    return None


def by_winograd(
    side: int,
    result_shape: Sequence[int],
    inputs: FramedImages[int],
    activation: str | None,
    operands: Sequence[Argument],
    machine: Machine,
) -> Call:
    """As `direct`, with a weight from `transform_weight`, and contiguous inputs."""
    images, height, width, outs = result_shape
    channels, points = inputs.channels, winograd.count_points(side)
    patches, strips = images * winograd.count_patches(side, height, width), ceil_div(outs, STRIP)
    tile = conv_tile(machine.target, f32, patches)
    threads = threads_for(patches * points * channels * outs, machine.threads)
    tiles = ceil_div(patches, tile.height)
    # Tasks that share patches each transform them, so they do only if there are too few.
    parts = 1 if tiles >= _TASKS_PER_THREAD * threads else min(threads, strips)
    in_cache = cache_bytes(2) // 2 // (points * (channels + STRIP) * f32.size)
    runs = ceil_div(tiles, ceil_div(max(in_cache, _LEAST_TASK_PATCHES), tile.height))
    task_patches = ceil_div(tiles, round_up(runs, ceil_div(threads, parts))) * tile.height
    tasks = parts * ceil_div(patches, task_patches)
    header = machine.load_kernel(WinogradConvolve(side, activation, tile), tasks, threads)
    sizes = [winograd.scratch_elements(side, task_patches, channels)]
    _, stride, scratch_bytes = lay_out_scratch(sizes, f32, header.threads)
    call = ConvCall[Argument]._make((patches, task_patches, outs, *operands))
    plan = WinogradPlan[Argument](height, width, parts, stride, SCRATCH)
    return Call(header, [*call, *plan, *inputs], scratch_bytes)
