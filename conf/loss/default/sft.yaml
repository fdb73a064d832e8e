defaults:
  - /loss/nll@_here_
