defaults:
  - /loss/kto@_here_
