"""The message updates of structured factors."""
