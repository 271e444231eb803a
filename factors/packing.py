"""Packs dense or ragged tables into flat arrays."""

import array
import contextlib
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.errors import InvalidModelError
from semx.factors.names import Names
from semx.factors.structured_factor import StructuredFactor
from semx.factors.validation import check_scopes, describe_factor, to_float_array, to_index_array

# For fewer tables, a Python loop is faster than the numpy calls that replace it.
MIN_VECTORIZED_PAIRS = 200


class PackedFactors(NamedTuple):
    """The arrays of a `FactorSet`, with tables that are not yet validated or logarithms."""

    scope_offsets: Ints
    scope_variables: Ints
    table_starts: Ints
    tables: Floats
    definitions: tuple[StructuredFactor, ...]
    definition_indices: Ints


class _Tables(NamedTuple):
    """The concatenated entries and shapes of some tables, with the length of each."""

    entries: Floats
    sizes: Ints
    ndims: Ints
    shapes: Ints


def pack_unary(unary: Any) -> tuple[Ints, Floats]:
    """Return the cardinalities and concatenated rows of an ``(n, k)`` array or a ragged list."""
    if isinstance(unary, np.ndarray) and unary.dtype != object:
        if unary.ndim != 2:
            raise InvalidModelError(f"unary must have shape (n, k), not {unary.shape}")
        return np.full(len(unary), unary.shape[1]), to_float_array(unary, "unary").ravel()
    rows = [_convert_table(row, "variable", variable) for variable, row in enumerate(unary)]
    for variable, row in enumerate(rows):
        if row.ndim != 1:
            raise InvalidModelError(
                f"variable {variable} needs a vector of potentials, not shape {row.shape}"
            )
    return np.array([len(row) for row in rows], np.int64), _concatenate_tables(rows)


def pack_pairwise(pairwise: Any, edges: Ints, names: Names) -> tuple[Floats, Ints]:
    """Return the flat entries and each edge's offset, from one table, a stack or a list."""
    shapes = names.cardinalities[edges]
    if not isinstance(pairwise, np.ndarray) or pairwise.dtype == object:
        if len(pairwise) == 0 or _convert_table(pairwise[0], "factor", 0).ndim != 1:
            return pack_tables(pairwise, list(map(tuple, shapes.tolist())), edges, names)
    elif pairwise.size == 0:
        return pack_tables([], list(map(tuple, shapes.tolist())), edges, names)
    stack = to_float_array(pairwise, "pairwise")
    if stack.ndim == 2:
        stack = np.broadcast_to(stack, (len(edges), *stack.shape))
    if stack.ndim != 3 or len(stack) != len(edges):
        raise InvalidModelError(
            f"pairwise must have shape ({len(edges)}, k, k) or (k, k), not {stack.shape}"
        )
    mismatch_mask = shapes != stack.shape[1:]
    if mismatch_mask.any():
        edge = int(mismatch_mask.argmax()) // 2
        raise _make_shape_error(edge, edges[edge], stack.shape[1:], names)
    if stack.strides[0] == 0:
        return stack[:1].ravel(), np.zeros(len(edges), np.int64)
    return stack.ravel(), np.arange(len(edges)) * (stack.shape[1] * stack.shape[2])


def pack_tables(
    tables: Sequence[Any], shapes: Sequence[tuple[int, ...]], scopes: Any, names: Names
) -> tuple[Floats, Ints]:
    """Return the flat entries and each table's offset. A repeated object is stored once."""
    tables = list(tables)  # Keeps every object alive, so that no id is reused.
    if len(tables) != len(shapes):
        raise InvalidModelError(f"expected {len(shapes)} tables, got {len(tables)}")
    index_by_id: dict[int, int] = {}
    unique_tables: list[Floats] = []
    table_indices = []
    for factor, table in enumerate(tables):
        index = index_by_id.setdefault(id(table), len(unique_tables))
        if index == len(unique_tables):
            unique_tables.append(_convert_table(table, "factor", factor))
        if unique_tables[index].shape != shapes[factor]:
            raise _make_shape_error(factor, scopes[factor], unique_tables[index].shape, names)
        table_indices.append(index)
    starts = compute_offsets(np.array([table.size for table in unique_tables], np.int64))
    return _concatenate_tables(unique_tables), starts.take(table_indices)


def pack_factors(pairs: Iterable[tuple[Any, Any]], names: Names) -> PackedFactors:
    """Pack ``(scope, table or structured factor)`` pairs. A 2-D scope is a factor for each row."""
    scopes, values = _split_pairs(pairs)  # Keeps every object alive, so that no id is reused.
    arities, row_counts, variables = _pack_scopes(scopes)
    offsets = compute_offsets(arities.repeat(row_counts))
    check_scopes(offsets, variables, names)
    structured_types = {cls for cls in set(map(type, values)) if issubclass(cls, StructuredFactor)}
    if (
        not structured_types
        and len(values) < MIN_VECTORIZED_PAIRS
        and set(row_counts.tolist()) <= {1}
    ):
        bounds = list(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
        state_counts = names.cardinalities[variables].tolist()
        shapes = [tuple(state_counts[bound]) for bound in bounds]
        scopes = list(map(variables.tolist().__getitem__, bounds))
        entries, starts = pack_tables(values, shapes, scopes, names)
        return PackedFactors(offsets, variables, starts, entries, (), np.full(len(values), -1))
    first_pairs, value_indices = _find_unique_objects(values)
    if len(first_pairs) < len(values):
        values = [values[pair] for pair in first_pairs.tolist()]
    is_dense = np.array([type(value) not in structured_types for value in values], bool)
    # Tables have the codes 0, 1 and so on, and definitions have -1, -2 and so on.
    codes = np.cumsum(is_dense) - 1
    definitions: list[StructuredFactor] = []
    code_by_definition: dict[StructuredFactor, int] = {}
    codes[~is_dense] = [
        _register_definition(value, definitions, code_by_definition)
        for value in itertools.compress(values, (~is_dense).tolist())
    ]
    codes = codes[value_indices].repeat(row_counts)
    tables = _convert_tables(
        list(itertools.compress(values, is_dense.tolist())),
        compute_offsets(row_counts)[first_pairs[is_dense]],
    )
    dense_factors = np.flatnonzero(codes >= 0)
    _check_shapes(tables, codes[dense_factors], dense_factors, offsets, variables, names)
    starts = np.full(len(codes), -1)
    starts[dense_factors] = compute_offsets(tables.sizes)[codes[dense_factors]]
    definition_indices = np.maximum(-1 - codes, -1)
    return PackedFactors(
        offsets, variables, starts, tables.entries, tuple(definitions), definition_indices
    )


def _split_pairs(pairs: Iterable[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """Return the scopes of `pairs`, and their tables or structured factors."""
    requirement = "factors must be a list of (scope, table or structured factor) pairs"
    if not isinstance(pairs, Iterable):
        raise InvalidModelError(f"{requirement}, got {type(pairs).__name__}")
    pairs = list(pairs)
    try:
        return [scope for scope, _ in pairs], [value for _, value in pairs]
    except (TypeError, ValueError) as error:
        raise InvalidModelError(f"{requirement}: {error}") from None


def _find_unique_objects(values: list[Any]) -> tuple[Ints, Ints]:
    """Return the ascending first index of each distinct object, and each value's rank in those."""
    ids = np.fromiter(map(id, values), np.uint64, len(values))
    _, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
    is_first = np.zeros(len(values), bool)
    is_first[first_indices] = True
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[first_indices][inverse]


def _pack_scopes(scopes: list[Any]) -> tuple[Ints, Ints, Ints]:
    """Return each scope's arity and number of rows, and the concatenated variables."""
    row_counts, blocks, start = np.ones(len(scopes), np.int64), [], 0
    scope_types = set(map(type, scopes))
    for cls in scope_types:
        if not issubclass(cls, Collection):
            raise InvalidModelError(
                f"a scope must be a sequence of variable indices, got {cls.__name__}"
            )
    array_types = {cls for cls in scope_types if issubclass(cls, np.ndarray)}
    is_array = map(array_types.__contains__, map(type, scopes)) if array_types else ()
    for index in list(itertools.compress(itertools.count(), is_array)):
        scope = np.asarray(scopes[index])
        if scope.ndim not in (1, 2):
            raise InvalidModelError(f"a scope must have 1 or 2 dimensions, got shape {scope.shape}")
        if start < index:
            blocks.append(_concatenate_scopes(scopes[start:index]))
        blocks.append(scope if scope.dtype == np.int64 else to_index_array(scope, "scopes"))
        start = index + 1
        if scope.ndim == 2:
            row_counts[index], scopes[index] = len(scope), range(scope.shape[1])
    blocks.append(_concatenate_scopes(scopes[start:]))
    arities = np.fromiter(map(len, scopes), np.int64, len(scopes))
    return arities, row_counts, np.concatenate(blocks, axis=None)


def _concatenate_scopes(scopes: list[Any]) -> Ints:
    variables = list(itertools.chain.from_iterable(scopes))
    with contextlib.suppress(TypeError, OverflowError):
        return np.asarray(array.array("q", variables), np.int64)
    for variable in variables:
        if isinstance(variable, str):
            raise InvalidModelError(
                f"a scope must contain variable indices, got {variable!r}; "
                "model.add_factors accepts variable names"
            )
    indices = to_index_array(variables, "scopes")
    if indices.ndim != 1:
        raise InvalidModelError("a scope must contain variable indices, or be a 2-D numpy array")
    return indices


def _convert_tables(values: list[Any], factors: Ints) -> _Tables:
    """Convert the tables of `factors`, in one call if they have the same shape."""
    with contextlib.suppress(InvalidModelError):
        stack, ones = to_float_array(values, "tables"), np.ones(len(values), np.int64)
        shape = np.array(stack.shape[1:], np.int64)
        return _Tables(
            stack.ravel(), ones * shape.prod(), ones * len(shape), np.tile(shape, len(values))
        )
    tables = [
        _convert_table(value, "factor", factor)
        for value, factor in zip(values, factors.tolist(), strict=True)
    ]
    return _Tables(
        _concatenate_tables(tables),
        np.array([table.size for table in tables], np.int64),
        np.array([table.ndim for table in tables], np.int64),
        np.array([length for table in tables for length in table.shape], np.int64),
    )


def _register_definition(
    definition: StructuredFactor,
    definitions: list[StructuredFactor],
    code_by_definition: dict[StructuredFactor, int],
) -> int:
    """Return the code of an equal definition, or append `definition` and return a new code."""
    new_code = -1 - len(definitions)
    try:
        code = code_by_definition.setdefault(definition, new_code)
    except TypeError:  # An unhashable definition is identified by its id.
        code = new_code
    if code == new_code:
        definitions.append(definition)
    return code


def _check_shapes(
    tables: _Tables,
    table_indices: Ints,
    factors: Ints,
    offsets: Ints,
    variables: Ints,
    names: Names,
) -> None:
    """Raise `InvalidModelError` unless each of `factors` has a table of its scope's shape."""
    arities = offsets[factors + 1] - offsets[factors]
    shape_starts = compute_offsets(tables.ndims)[table_indices]
    mismatches = np.flatnonzero(tables.ndims[table_indices] != arities)
    if len(mismatches) == 0:
        actual = tables.shapes[expand_ranges(shape_starts, arities)]
        expected = names.cardinalities[variables[expand_ranges(offsets[factors], arities)]]
        mismatches = np.arange(len(factors)).repeat(arities)[actual != expected]
    for index in mismatches[:1]:
        factor = factors[index]
        scope = variables[offsets[factor] : offsets[factor + 1]]
        shape = tables.shapes[shape_starts[index] :][: tables.ndims[table_indices[index]]]
        raise _make_shape_error(factor, scope, tuple(shape.tolist()), names)


def _convert_table(table: Any, owner_type: str, owner_index: int) -> Floats:
    if type(table) is np.ndarray and table.dtype == np.float64:
        return table
    if isinstance(table, type) and issubclass(table, StructuredFactor):
        raise InvalidModelError(
            f"{owner_type} {owner_index} must be an instance, not the class {table.__name__}"
        )
    if isinstance(table, StructuredFactor):
        raise InvalidModelError(f"only FactorModel.from_factors accepts a {type(table).__name__}")
    return to_float_array(table, f"the table of {owner_type} {owner_index}")


def _concatenate_tables(tables: list[Floats]) -> Floats:
    return np.concatenate(tables, axis=None) if tables else np.empty(0)


def _make_shape_error(factor: int, scope: Any, shape: tuple[int, ...], names: Names) -> Exception:
    expected = tuple(int(names.cardinalities[variable]) for variable in scope)
    return InvalidModelError(
        f"{describe_factor(factor, scope, names)} needs a table of shape {expected}, not {shape}"
    )
