defaults:
  - /loss/classification@_here_
