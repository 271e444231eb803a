"""Inference and parameter learning on many rows of evidence."""
