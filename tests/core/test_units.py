import pytest

from blockwright.core import units
from blockwright.core.units import format_bytes, format_flop_rate, format_quantity, format_seconds


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (2.5e-10, "0.25 ns"),
        (1.234e-6, "1.23 us"),
        (0.0009994, "999 us"),
        (0.0009996, "1 ms"),
        (-0.02, "-20 ms"),
        (12345.6, "12346 s"),
    ],
)
def test_seconds(seconds, text):
    assert format_seconds(seconds) == text


@pytest.mark.parametrize(
    ("count", "decimal", "binary"),
    [
        (0, "0 B", "0 B"),
        (1000, "1 kB", "1000 B"),
        (10**9, "1 GB", "954 MiB"),
        (2**30, "1.07 GB", "1 GiB"),
        (5 * 10**15, "5000 TB", "4547 TiB"),
    ],
)
def test_decimal_and_binary_bytes_differ(count, decimal, binary):
    assert (format_bytes(count), format_bytes(count, binary=True)) == (decimal, binary)


def test_rates():
    assert format_quantity(24e9, "B/s") == "24 GB/s"
    assert format_quantity(2**20, "B/s", binary=True) == "1 MiB/s"
    assert format_flop_rate(183.4e9) == "183 GFLOP/s"


@pytest.mark.parametrize("binary", [False, True])
def test_a_printed_rate_reads_back_as_itself(binary):
    text = units.format_quantity(2**31, "B/s", binary=binary)
    assert text == ("2 GiB/s" if binary else "2.15 GB/s")
    assert units.parse_quantity(text) == (pytest.approx(2**31, rel=2e-3), "B/s")


@pytest.mark.parametrize("text", ["12", "1,5 GB/s", "3 Gb/s", "-1 s", "GB", "nan s"])
def test_a_quantity_needs_a_number_and_a_known_unit(text):
    with pytest.raises(ValueError, match="unit"):
        units.parse_quantity(text)
