"""The readers' records become rows: checked values under our field names."""
