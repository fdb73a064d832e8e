defaults:
  - /loss/sigmoid@_here_
