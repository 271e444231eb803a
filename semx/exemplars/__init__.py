"""Finding objects from a few exemplar boxes, without a trained model."""
