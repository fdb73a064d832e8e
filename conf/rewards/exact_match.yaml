exact_match:
  weight: 1.0
