"""Box matching, curves, confusion matrices, error analysis and the `Evaluation` of them all."""
