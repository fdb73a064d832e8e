"""Files, saved data sets and hub data sets, read as records of plain JSON values."""
