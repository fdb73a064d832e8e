"""How much memory a run needs, worked out with no GPU, no weights and no Megatron."""
