"""Depth-first branch and bound."""
