import itertools

import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model

from semx.factors import FactorModel, ImpossibleEvidenceError
from semx.inference.runtime.threads import Deadline
from semx.inference.search.feasibility import find_feasible_assignment


def make_random_formula(seed, variable_count, clause_count):
    rng, clauses = np.random.default_rng(seed), []
    for _ in range(clause_count):
        table = np.ones(8)
        table[rng.integers(8)] = 0
        clauses.append((rng.choice(variable_count, 3, replace=False), table.reshape(2, 2, 2)))
    return FactorModel.from_factors([2] * variable_count, clauses)


def test_find_feasible_assignment_random_formulas_match_enumeration():
    outcomes = set()
    for seed in range(30):
        model = make_random_formula(seed, 10, 48)
        is_satisfiable = enumerate_model(model).best_log_value == 0
        outcomes.add(is_satisfiable)
        if is_satisfiable:
            assert model.log_value(find_feasible_assignment(model, Deadline(None))) == 0
        else:
            with pytest.raises(ImpossibleEvidenceError):
                find_feasible_assignment(model, Deadline(None))
    assert outcomes == {False, True}


@pytest.mark.parametrize("seed", range(3))
def test_find_feasible_assignment_large_planted_model_succeeds(seed):
    model = make_random_model(seed, 150, 300, (1, 4), zero_fraction=0.35)
    assert model.log_value(find_feasible_assignment(model, Deadline(None), seed)) > -np.inf


def test_find_feasible_assignment_exhausted_budget_returns_none():
    edges = list(itertools.combinations(range(14), 2))
    model = FactorModel.from_pairwise(np.ones((14, 13)), edges, 1 - np.eye(13))
    assert find_feasible_assignment(model, Deadline(None), max_seconds=0.01) is None
