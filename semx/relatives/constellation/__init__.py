"""Fergus, Perona and Zisserman's constellation model."""
