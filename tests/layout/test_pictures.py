import re
import struct
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from layout_cases import layouts, peak_bytes, quick
from numpy.testing import assert_array_equal

from blockwright import Layout, patterns

MASK = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)


def png_shades(data):
    """Decode an indexed PNG, checking its structure, to each pixel's place in the palette."""
    assert data[:8] == b"\x89PNG\r\n\x1a\n"
    chunks, at = {}, 8
    while at < len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4])
        assert zlib.crc32(data[at + 4 : end]) == int.from_bytes(data[end : end + 4])
        chunks[data[at + 4 : at + 8]] = data[at + 8 : end]
        at = end + 4
    assert list(chunks) == [b"IHDR", b"PLTE", b"IDAT", b"IEND"]
    width, height, *encoding = struct.unpack(">II5B", chunks[b"IHDR"])
    assert encoding == [8, 3, 0, 0, 0]
    lines = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, width + 1)
    assert not lines[:, 0].any()
    assert lines.max() < len(chunks[b"PLTE"]) // 3
    return lines[:, 1:]


def svg_painted(path):
    root = ElementTree.parse(path).getroot()
    _, _, cols, rows = map(int, root.get("viewBox").split())
    painted = np.zeros((rows, cols), bool)
    for element in root.iter("{http://www.w3.org/2000/svg}path"):
        for left, y, right in re.findall(r"M(\d+) (\d+)H(\d+)v1H\1", element.get("d")):
            painted[int(y), int(left) : int(right)] = True
    return painted


def test_text_shows_each_block_when_there_is_room():
    assert Layout(MASK, (16, 1)).to_text().splitlines() == ["████··██", "········", "··████··"]


def test_text_shades_patches_and_is_blank_or_full_only_where_they_are():
    mask = np.zeros((20, 20), bool)
    mask[:10] = True
    mask[0, 10] = False
    mask[10, 0] = True
    assert Layout(mask, 1).to_text(width=4).splitlines() == ["██▓▓", "░░··"]


@quick
@given(layouts())
def test_any_layout_can_be_drawn_within_bounds(layout):
    lines = layout.to_text(width=16).splitlines()
    assert 1 <= len(lines) <= 8
    assert len({len(line) for line in lines}) == 1
    assert len(lines[0]) <= 16
    assert (set("".join(lines)) == {"·"}) == (layout.nnz == 0)
    pixels = png_shades(layout._repr_png_())
    assert max(pixels.shape) <= 512
    assert pixels.any() == (layout.nnz > 0)


def test_png_has_the_proportions_of_the_matrix(tmp_path):
    Layout(MASK, (4, 2)).save_picture(tmp_path / "layout.PNG", size=24)
    pixels = png_shades((tmp_path / "layout.PNG").read_bytes())
    assert_array_equal(pixels > 0, MASK.repeat(8, axis=0).repeat(4, axis=1))


def test_svg_paints_the_present_blocks(tmp_path):
    Layout(MASK, (4, 2)).save_picture(str(tmp_path / "layout.svg"), size=24)
    assert_array_equal(svg_painted(tmp_path / "layout.svg"), MASK)
    assert 'width="16" height="24"' in (tmp_path / "layout.svg").read_text()


def test_one_block_shows_in_a_huge_layout_without_a_mask_of_it(tmp_path):
    layout = Layout.from_indices([65535], [0], (65536, 65536), 1)
    data, peak = peak_bytes(layout._repr_png_)
    assert peak < 5e6
    assert np.argwhere(png_shades(data)).tolist() == [[511, 0]]
    layout.save_picture(tmp_path / "huge.svg")
    assert np.argwhere(svg_painted(tmp_path / "huge.svg")).tolist() == [[255, 0]]


def test_a_busy_svg_stays_small(tmp_path):
    patterns.random((1024, 1024), 1, 0.5, seed=0).save_picture(tmp_path / "busy.svg", size=4096)
    assert (tmp_path / "busy.svg").stat().st_size < 1.2e6


def test_a_very_thin_matrix_stays_visible():
    assert png_shades(patterns.dense((1, 100_000), 1)._repr_png_()).shape == (32, 512)


def test_bad_input_is_named_and_writes_nothing(tmp_path):
    layout = Layout(MASK)
    with pytest.raises(ValueError, match=r"\.png or \.svg, got .*layout\.jpg"):
        layout.save_picture(tmp_path / "layout.jpg")
    with pytest.raises(ValueError, match="size must be from 1 to 4096, got 100000"):
        layout.save_picture(tmp_path / "layout.png", size=100_000)
    with pytest.raises(FileNotFoundError, match="missing"):
        layout.save_picture(tmp_path / "missing" / "layout.png")
    with pytest.raises(ValueError, match="width must be from 2 to 1024, got 1"):
        layout.to_text(width=1)
    assert not list(tmp_path.iterdir())
