import numpy as np
import pytest

from semx.factors import InvalidOptionError, potts, truncated_distance


def test_potts_penalizes_different_labels():
    assert potts(2, 3).tolist() == [[0, -3], [-3, 0]]


def test_truncated_distance_is_constant_beyond_cutoff():
    assert truncated_distance(4, cutoff=2, slope=3, power=2)[0].tolist() == [0, -3, -12, -12]


def test_potts_infinite_penalty_is_hard_constraint():
    assert potts(2, np.inf).tolist() == [[0, -np.inf], [-np.inf, 0]]


@pytest.mark.parametrize(
    ("build_table", "arguments", "parameter_name"),
    [
        (potts, (2, np.nan), "penalty"),
        (potts, (2, -np.inf), "penalty"),
        (potts, (0,), "states"),
        (truncated_distance, (2.5, 1), "states"),
        (truncated_distance, (3, np.nan), "cutoff"),
        (truncated_distance, (3, 1, np.inf), "slope"),
        (truncated_distance, (3, 1, 1, np.nan), "power"),
        (truncated_distance, (3, 1, 1, -1), "power"),
    ],
)
def test_table_builder_invalid_argument_raises(build_table, arguments, parameter_name):
    with pytest.raises(InvalidOptionError, match=parameter_name):
        build_table(*arguments)
