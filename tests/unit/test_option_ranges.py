"""The range checks that all commands and engines share."""

import math

import pytest

from selfkd_plugin.errors import UserError
from selfkd_plugin.generation.option_ranges import RANGES, check_ranges


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lenpen": 400.0}, "--lenpen must be a number from -10 to 10, got 400.0"),
        ({"candidates": 10**8}, "--candidates must be an integer from 1 to 128, got 100000000"),
        ({"beam": 2.5}, "--beam must be an integer from 1 to 1000, got 2.5"),
        ({"batch_size": 0}, "--batch-size must be an integer >= 1, got 0"),
        ({"temperature": 0}, "--temperature must be a number from 0.001 to 1000, got 0"),
    ],
)
def test_error_names_the_flag_the_range_and_the_value(options, message):
    with pytest.raises(UserError) as error:
        check_ranges(**options)
    assert str(error.value) == message


@pytest.mark.parametrize("name", RANGES)
def test_only_numbers_inside_the_range_are_accepted(name):
    minimum = RANGES[name].minimum
    check_ranges(**{name: minimum})
    check_ranges(**{name: None})
    for value in minimum - 1, math.nan, -math.inf, "1", True:
        with pytest.raises(UserError, match=name.replace("_", "-")):
            check_ranges(**{name: value})
