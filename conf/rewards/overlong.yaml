overlong:
  weight: 1.0
