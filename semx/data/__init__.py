"""Images and their annotations: reading them, and rendering synthetic ones."""
