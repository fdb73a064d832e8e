"""Replies from the weights that train. Only `decoder` and `own_layers` import Megatron."""
