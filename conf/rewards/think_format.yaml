think_format:
  weight: 1.0
