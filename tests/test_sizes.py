import pytest

from closure_probe.sizes import format_apart, format_size, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("10 MiB", 10 * 2**20),
        ("10mb", 10**7),
        ("1.5GB", 15 * 10**8),
        (" 100kB\n", 10**5),
        ("0", 0),
        ("1.1 MB", 1_100_000),
        (0, 0),
        (1e6, 10**6),
    ],
)
def test_accepted_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    "size",
    ["10 MBxyz", -1, "-1MB", "", "MB", "1,5GB", "10M", float("nan"), float("inf"), None, True],
)
def test_a_bad_size_names_the_accepted_forms(size):
    with pytest.raises((ValueError, TypeError), match="'10MB', '10 MiB'"):
        parse_size(size)


def test_sizes_that_round_alike_are_given_in_bytes():
    assert format_size(2**20) == "1.0 MiB"
    assert format_apart(2**20 + 1, 2**20) == ("1,048,577 B", "1,048,576 B")
