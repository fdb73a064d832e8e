"""The model writes answers, uses tools and is scored. Its answers then become rows to train on."""
