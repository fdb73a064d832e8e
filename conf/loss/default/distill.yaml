defaults:
  - /loss/jsd@_here_
