_target_: nemo_lite.losses.CISPOLoss
epsilon_high: 5.0
beta: 0.0
