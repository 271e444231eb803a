"""Pretraining of the box refinement network that ships with semx."""
