"""Variable elimination: exact on a junction tree, approximate on a join graph."""
