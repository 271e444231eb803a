"""Queries on part of a network: pruning, cached elimination plans, and the choice of a solver."""
