"""Estimators and bounds of log Z that converge to the exact value, with marginals."""
