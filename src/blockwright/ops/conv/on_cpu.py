"""The convolution on the CPU. A pointwise one with its channels last is a linear layer."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor, get_num_threads

from blockwright.cpu.common.view import View
from blockwright.cpu.conv.launch import ConvCall, ConvLaunch, pixel_step
from blockwright.jit.scratch import prefer_huge_pages
from blockwright.ops import machine, on_cpu
from blockwright.ops.checks import SCALARS
from blockwright.ops.conv.chunks import ConvSpec, empty_like_images, empty_with_channels_last
from blockwright.ops.signatures import find_or_prepare

# Well below the size at which malloc always maps afresh: it also trims the heap between steps.
_LARGE_IMAGES = 4 << 20

_prepare: Callable[..., ConvLaunch] = functools.lru_cache(512)(ConvLaunch)


def _view(images: Tensor) -> View:
    return View(SCALARS[images.dtype], tuple(images.shape), images.stride())


def _advise_huge_pages(images: Tensor) -> Tensor:
    if images.nbytes >= _LARGE_IMAGES:
        prefer_huge_pages(images.data_ptr(), images.nbytes)
    return images


def _walkable(images: Tensor, conv: ConvSpec, *, is_fine: bool, copies: bool = True) -> Tensor:
    """The images, or else others with their channels last, if the kernels cannot walk these."""
    if pixel_step(_view(images), conv.window.stride[-1] if is_fine else 1) is not None:
        return images
    other = empty_with_channels_last(images, images.shape)
    return other.copy_(images) if copies else other


def _as_rows(conv: ConvSpec, first: Tensor, second: Tensor) -> list[Tensor] | None:
    """Both as [pixel, channel], if that makes the convolution a linear layer."""
    if first.stride(1) == 1 and conv.window.is_pointwise and first.shape[2:] == second.shape[2:]:
        moved = [images.movedim(1, -1) for images in (first, second)]
        if all(images.is_contiguous() for images in moved):
            return [images.flatten(0, -2) for images in moved]
    return None


def _linear(
    rows: Tensor, values: Tensor, bias: Tensor | None, conv: ConvSpec, to: Tensor, backward: bool
) -> None:
    layout, values = conv.layout, values.mT.contiguous().mT
    prepare = on_cpu.prepare_transposed if backward else on_cpu.prepare_linear
    state = get_num_threads(), machine.forks
    launch = find_or_prepare(prepare, state, layout, rows, values, None, bias, None).launch
    inputs, outputs = (to, rows) if backward else (rows, to)
    offset = 0 if bias is None else bias.data_ptr()
    launch.run(inputs.data_ptr(), values.data_ptr(), outputs.data_ptr(), offset)


def _fill_with_bias(images: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return images.zero_()
    return images.copy_(bias.view(-1, *[1] * (images.dim() - 2)))


def product(
    source: Tensor,
    values: Tensor,
    bias: Tensor | None,
    conv: ConvSpec,
    size: Sequence[int],
    backward: bool,
) -> Tensor:
    """From inputs to outputs of this size, or if `backward`, the adjoint."""
    result = _advise_huge_pages(empty_like_images(source, conv.layout.shape[backward], size))
    bias = None if bias is None else bias.contiguous()
    if not (result.numel() and source.numel() and conv.layout.nnz):
        return _fill_with_bias(result, bias)
    if (bias is None or not backward) and (rows := _as_rows(conv, source, result)):
        _linear(rows[0], values, bias, conv, rows[1], backward)
        return result
    into_fine = conv.transposed != backward
    source = _walkable(source, conv, is_fine=not into_fine)
    target = _walkable(result, conv, is_fine=into_fine, copies=False)
    x, y = (target, source) if backward else (source, target)
    call = ConvCall(*conv, _view(x), _view(y))
    launch = _prepare("input_grad" if backward else "forward", call, machine.current())
    if not launch.covers:
        _fill_with_bias(target, bias)
    stored = values.mT.to(on_cpu.accumulator_dtype(values.dtype)).contiguous()
    offset = 0 if bias is None else bias.data_ptr()
    launch.run(source.data_ptr(), stored.data_ptr(), target.data_ptr(), offset)
    return result if target is result else result.copy_(target)


def sampled(dy: Tensor, x: Tensor, conv: ConvSpec) -> Tensor:
    """The weights' gradient."""
    layout, (rows, cols) = conv.layout, conv.layout.block
    shape = layout.nnz, cols * conv.window.taps, rows
    if not (x.numel() and dy.numel() and layout.nnz):
        return x.new_zeros(shape).mT
    if pixels := _as_rows(conv, dy, x):
        return on_cpu.sampled_matmul(pixels[0].T, pixels[1].T, layout, None)
    x = _walkable(x, conv, is_fine=not conv.transposed)
    dy = _walkable(dy, conv, is_fine=conv.transposed)
    launch = _prepare("weight_grad", ConvCall(*conv, _view(x), _view(dy)), machine.current())
    sums = x.new_empty(launch.crews, *shape, dtype=on_cpu.accumulator_dtype(x.dtype))
    launch.run(x.data_ptr(), sums.data_ptr(), dy.data_ptr())
    return (sums.sum(0) if launch.crews > 1 else sums[0]).to(x.dtype).mT
