tool_calls:
  weight: 1.0
