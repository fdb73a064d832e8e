# Needs the extra math-verify.
math:
  weight: 1.0
