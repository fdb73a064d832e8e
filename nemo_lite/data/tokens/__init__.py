"""Rows become token examples. `nemo_lite.data.prepare` drives these parts."""
