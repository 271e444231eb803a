"""Model files in the format of the UAI inference competitions."""

from pathlib import Path

import numpy as np

from semx.factors.arrays import Ints, compute_offsets, expand_ranges
from semx.factors.errors import FormatError, InvalidModelError
from semx.factors.model import FactorModel
from semx.factors.uai_table_order import convert_to_standard_order
from semx.factors.uai_tokens import (
    FilePath,
    UaiTokens,
    format_list,
    format_potential,
    read_text,
    strip_comments,
)
from semx.factors.validation import compute_table_sizes

# The states of a variable in no factor take no space in the file, so a few bytes could request
# gigabytes. All other states are bounded by the file's size.
MAX_ISOLATED_STATES = 10_000_000
# numpy's limit on array dimensions. Only variables with one state can make a scope longer.
MAX_ARITY = 64

_CARDINALITIES_START = 2


def read_uai(path: FilePath) -> FactorModel:
    """Read a ``MARKOV`` or ``BAYES`` file. Variables, states and factors keep their indices.

    Comments are ignored. ``BAYES`` tables in pgmpy's or pyAgrum's order are transposed.

    Raises
    ------
    FormatError
        If the file is invalid or its table order is ambiguous. The message names the cause.
    """
    text = read_text(path)
    tokens = UaiTokens(path, strip_comments(text), ("MARKOV", "BAYES"))
    variable_count = tokens.read_integer(1, "the number of variables")
    cardinalities = tokens.read_integers(
        _CARDINALITIES_START, variable_count, f"{variable_count} positive cardinalities", 1
    )
    offsets, variables, tables_start = _read_scopes(tokens, variable_count)
    _check_isolated_states(tokens, cardinalities, variables)
    try:
        table_sizes = compute_table_sizes(cardinalities, offsets, variables)
        entry_indices = _find_table_entries(tokens, tables_start, table_sizes)
        log_tables = tokens.read_log_potentials(entry_indices)
        model = FactorModel.from_flat(cardinalities, offsets, variables, log_tables, log=True)
        return convert_to_standard_order(model, text, tokens, entry_indices)
    except InvalidModelError as error:
        raise FormatError(f"{path}: {error}") from None


def _read_scopes(tokens: UaiTokens, variable_count: int) -> tuple[Ints, Ints, int]:
    """Return the scope offsets, the scope variables and the index of the next token."""
    start = _CARDINALITIES_START + variable_count + 1
    factor_count = tokens.read_integer(start - 1, "the number of factors")
    prefix_indices, end = tokens.find_lists(start, factor_count, "scope")
    integers = tokens.read_integers(start, end - start, "a non-negative integer in a scope")
    arities = integers[prefix_indices - start]
    if arities.max(initial=0) > MAX_ARITY:
        index = prefix_indices[arities.argmax()]
        raise tokens.make_token_error(index, f"a scope of at most {MAX_ARITY} variables")
    variable_indices = expand_ranges(prefix_indices + 1, arities)
    variables = integers[variable_indices - start]
    if variables.max(initial=-1) >= variable_count:
        index = variable_indices[np.argmax(variables >= variable_count)]
        raise tokens.make_token_error(index, f"a variable below {variable_count}")
    return compute_offsets(arities), variables, end


def _check_isolated_states(tokens: UaiTokens, cardinalities: Ints, scope_variables: Ints) -> None:
    if cardinalities.sum(dtype=np.float64) <= MAX_ISOLATED_STATES:
        return
    state_counts = cardinalities.astype(np.float64)
    state_counts[scope_variables] = 0
    if state_counts.sum() > MAX_ISOLATED_STATES:
        variable = int(state_counts.argmax())
        raise tokens.make_error(
            _CARDINALITIES_START + variable,
            f"the variables in no factor have {state_counts.sum():.0f} states, and the limit is "
            f"{MAX_ISOLATED_STATES}; variable {variable} has {cardinalities[variable]}",
        )


def _find_table_entries(tokens: UaiTokens, start: int, table_sizes: Ints) -> Ints:
    """Validate the tables' length prefixes, and return the token index of each entry."""
    offsets = start + compute_offsets(table_sizes + 1)
    prefix_indices = offsets[:-1][offsets[:-1] < len(tokens)]
    mismatch_mask = tokens.values[prefix_indices] != table_sizes[: len(prefix_indices)]
    if mismatch_mask.any():
        factor = mismatch_mask.argmax()
        expected = f"{table_sizes[factor]}, the length of table {factor}"
        raise tokens.make_token_error(prefix_indices[factor], expected)
    tokens.check_min_length(offsets[-1], f"table {np.argmax(offsets > len(tokens)) - 1}")
    tokens.check_max_length(offsets[-1])
    return expand_ranges(prefix_indices + 1, table_sizes)


def write_uai(model: FactorModel, path: FilePath) -> None:
    """Write a ``MARKOV`` file: the model's factors in order, then its unary potentials.

    The format has no names. Only potentials outside the range of float64 have an exponent, as in
    ``2e+900``. Structured factors are written as `FactorModel.decompose` returns them.
    """
    model = model.decompose_for_export()
    factors = list(model.log_factors())
    with Path(path).open("w", encoding="utf-8") as file:
        print("MARKOV", model.n_variables, sep="\n", file=file)
        print(*model.cardinalities.tolist(), file=file)
        print(len(factors), *(format_list(scope) for scope, _ in factors), sep="\n", file=file)
        for _, log_table in factors:
            entries = " ".join(map(format_potential, log_table.ravel().tolist()))
            print("", log_table.size, entries, sep="\n", file=file)
