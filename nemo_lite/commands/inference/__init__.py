"""The commands that use a trained model: `evaluate`, `predict` and `chat`."""
