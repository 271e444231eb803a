"""Validation of a model's arrays. Each error names the invalid factor or variable."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints, compute_sizes, find_segment, set_read_only
from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.names import Names

# Far above any practical energy. With a larger term, a float64 sum cannot resolve 1e-6.
MAX_LOG_POTENTIAL = 1e10
# 16 GiB of float64. Limits the entries of one table and the states of one model.
MAX_ENTRIES = 2**31
# Integers below this are exact in float64.
MAX_EXACT_INTEGER = 2.0**53


def to_float_array(values: Any, description: str) -> Floats:
    """Convert `values` to float64, without a copy where possible."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "fiubO":
            return array.astype(np.float64, copy=False)
    except TypeError, ValueError:
        pass
    raise InvalidModelError(f"{description} must be a rectangular array of real numbers")


def to_index_array(values: ArrayLike, description: str) -> Ints:
    """Copy `values` into an int64 array."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return np.array(values, np.int64, order="C")
    array = to_float_array(values, description)
    integer_mask = (np.abs(array) < MAX_EXACT_INTEGER) & (array == np.floor(array))
    if not integer_mask.all():
        raise InvalidModelError(
            f"{description} must contain integers, got {array.flat[integer_mask.argmin()]}"
        )
    return np.array(array, np.int64, order="C")


def validate_cardinalities(values: ArrayLike) -> Ints:
    """Copy the state counts, which must be positive."""
    cardinalities = to_index_array(values, "cardinalities")
    if cardinalities.ndim != 1:
        raise InvalidModelError(f"cardinalities must have shape (n,), not {cardinalities.shape}")
    if cardinalities.min(initial=1) < 1:
        raise InvalidModelError(f"variable {cardinalities.argmin()} has no states")
    if cardinalities.sum(dtype=np.float64) > MAX_ENTRIES:
        raise InvalidModelError(
            f"the model has over {MAX_ENTRIES} states; "
            f"variable {cardinalities.argmax()} has {cardinalities.max()}"
        )
    return cardinalities


def describe_factor(factor: int, scope: ArrayLike, names: Names) -> str:
    """Format a factor's index and variable names for an error message."""
    variable_names = tuple(names.variables[variable] for variable in np.asarray(scope))
    return f"factor {factor} over {variable_names!r}"


def check_scopes(offsets: Ints, variables: Ints, names: Names) -> None:
    """Raise `InvalidModelError` unless each scope contains distinct variables of the model."""
    if variables.size == 0:
        return
    variable_count = len(names.cardinalities)
    if variables.min() < 0 or variables.max() >= variable_count:
        index = np.argmax((variables < 0) | (variables >= variable_count))
        raise InvalidModelError(
            f"factor {find_segment(offsets, index)} refers to variable {variables[index]}, "
            f"but the variables are 0 to {variable_count - 1}"
        )
    factor_keys = np.arange(len(offsets) - 1) * variable_count
    keys = np.repeat(factor_keys, compute_sizes(offsets)) + variables
    keys.sort()
    duplicate_mask = keys[1:] == keys[:-1]
    if duplicate_mask.any():
        factor, variable = divmod(int(keys[duplicate_mask.argmax()]), variable_count)
        raise InvalidModelError(
            f"factor {factor} contains variable {names.variables[variable]!r} twice"
        )


def validate_edges(values: ArrayLike, names: Names) -> Ints:
    """Copy an ``(m, 2)`` array of scopes. Faster than `check_scopes` when they are valid."""
    edges = to_index_array(values, "edges")
    if edges.size == 0:
        return edges.reshape(0, 2)
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise InvalidModelError(f"edges must have shape (m, 2), not {edges.shape}")
    # As unsigned integers, negative indices exceed the variable count.
    is_in_range = edges.view(np.uint64).max(initial=0) < len(names.cardinalities)
    if not is_in_range or (edges[:, 0] == edges[:, 1]).any():
        check_scopes(np.arange(0, edges.size + 1, 2), edges.ravel(), names)
    return edges


def compute_table_sizes(cardinalities: Ints, offsets: Ints, variables: Ints) -> Ints:
    """Return the number of entries in each factor's table."""
    with np.errstate(over="ignore"):
        sizes = np.multiply.reduceat(np.append(cardinalities[variables], 1.0), offsets)[:-1]
    sizes[offsets[1:] == offsets[:-1]] = 1
    if sizes.max(initial=1) > MAX_ENTRIES:
        raise InvalidModelError(f"factor {sizes.argmax()} has over {MAX_ENTRIES} entries")
    return sizes.astype(np.int64)


def check_log_potentials(values: np.ndarray, name: str) -> None:
    """Raise `InvalidModelError` if `values` contains NaN, +inf or a number that is too large."""
    if not values.max(initial=0) <= MAX_LOG_POTENTIAL:
        value = values.flat[np.argmin(values <= MAX_LOG_POTENTIAL)]
        raise InvalidModelError(
            f"{name} must contain -inf or numbers up to {MAX_LOG_POTENTIAL:g}, got {value}"
        )


def to_log_potentials(values: Floats, is_log: bool, describe_owner: Callable[[int], str]) -> Floats:
    """Validate flat potentials and return their logarithms in a new array.

    `describe_owner` maps an index of `values` to the name of its factor or variable.
    """
    if is_log:
        if values.max(initial=0) <= MAX_LOG_POTENTIAL:
            return values.copy()
        index = int(np.argmin(values <= MAX_LOG_POTENTIAL))
        requirement = f"log-potentials must be -inf or numbers up to {MAX_LOG_POTENTIAL:g}"
    else:
        if values.min(initial=0) >= 0 and values.max(initial=0) < np.inf:
            with np.errstate(divide="ignore"):
                return np.log(values)
        index = int(np.argmin((values >= 0) & (values < np.inf)))
        requirement = "potentials must be finite and non-negative"
    raise InvalidModelError(f"{describe_owner(index)} contains {values[index]}: {requirement}")


def select_log_potentials(
    potentials: ArrayLike | None,
    log_potentials: ArrayLike | None,
    parameter_names: tuple[str, str] = ("potentials", "log_potentials"),
    ndim: int = 1,
) -> Floats | None:
    """Validate whichever of two alternative parameters is not None, and return its logarithms."""
    if potentials is None and log_potentials is None:
        return None
    if potentials is not None and log_potentials is not None:
        raise InvalidModelError(f"pass either {' or '.join(parameter_names)}, not both")
    is_log = potentials is None
    name = parameter_names[is_log]
    values = to_float_array(log_potentials if is_log else potentials, name)
    if values.ndim != ndim:
        expected = "a vector" if ndim else "a number"
        raise InvalidModelError(f"{name} must be {expected}, got shape {values.shape}")
    log_values = to_log_potentials(values.ravel(), is_log, lambda _: name)
    return set_read_only(log_values.reshape(values.shape))


def validate_strengths(values: ArrayLike | None, factor_count: int, log_tables: Floats) -> Floats:
    """Copy the multipliers of the factors' log tables. None means all ones."""
    if values is None:
        return np.ones(factor_count)
    strengths = to_float_array(values, "strengths").copy()
    if strengths.shape != (factor_count,):
        raise InvalidModelError(f"expected {factor_count} strengths, got shape {strengths.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        max_log_potentials = np.maximum(
            strengths * log_tables.max(initial=0), strengths * log_tables.min(initial=0)
        )
    valid_mask = max_log_potentials <= MAX_LOG_POTENTIAL
    if not valid_mask.all():
        factor = valid_mask.argmin()
        raise InvalidModelError(
            f"factor {factor} has strength {strengths[factor]}: a strength must keep "
            "log-potentials finite, and be positive if any table has zeros"
        )
    return strengths


def check_integers(min_value: int = 1, **parameters: object) -> None:
    """Raise `InvalidOptionError` unless each parameter is an integer of at least `min_value`."""
    for name, value in parameters.items():
        if not isinstance(value, Integral) or int(value) < min_value:
            raise InvalidOptionError(
                f"{name} must be an integer of at least {min_value}, got {value!r}"
            )
