_target_: nemo_lite.losses.DrGRPOLoss
epsilon: 0.2
epsilon_high: null  # follows epsilon
beta: 0.0
