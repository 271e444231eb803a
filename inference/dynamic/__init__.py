"""Inference on dynamic Bayesian networks."""
