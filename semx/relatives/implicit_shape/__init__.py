"""Leibe and Schiele's implicit shape model."""
