"""transformers' own module as the engine's network."""
