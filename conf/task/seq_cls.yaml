name: seq_cls
problem_type: null  # read from the labels
