from tidemill.common.formatting import counted, describe_bytes, dollars, duration, some_of


def test_small_amounts_are_not_rounded_away():
    assert [dollars(usd) for usd in (0, 0.0012, 1234.5)] == ["$0.00", "$0.0012", "$1,234.50"]


def test_a_size_is_given_in_the_largest_unit_that_it_fills():
    assert [describe_bytes(size) for size in (1023, 1536, 3 << 40)] == ["1023 B", "1.5 KiB", "3 TiB"]


def test_a_duration_shows_its_two_largest_units():
    assert [duration(length_s) for length_s in (59.6, 3725, 90000)] == ["1m00s", "1h02m", "1d01h"]


def test_only_one_is_singular():
    assert [counted(number, "job") for number in (0, 1, 1200)] == ["0 jobs", "1 job", "1,200 jobs"]


def test_a_long_list_is_cut_and_the_rest_counted():
    assert [some_of(list(names), most=2) for names in ("ab", "abcde")] == ["a, b", "a, b and 3 more"]
