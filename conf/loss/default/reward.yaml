defaults:
  - /loss/bradley_terry@_here_
