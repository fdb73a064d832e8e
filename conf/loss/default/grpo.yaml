defaults:
  - /loss/dapo@_here_
