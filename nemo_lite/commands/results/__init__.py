"""What becomes of a finished run: its export, its model card, its plot and `compare`."""
