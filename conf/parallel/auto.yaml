# @package _global_
# The layout that `plan` ranks fastest, with as little recomputation as fits. A degree above 1 is kept.
defaults:
  - default@parallel

parallel:
  auto: true
model:
  recompute: auto
