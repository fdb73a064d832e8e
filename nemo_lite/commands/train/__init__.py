"""`train`: `run.py` checks the inputs and the folder, and then `fit.py` trains on every rank."""
