"""Describe any language model that transformers loads, by the same table as our own families."""
