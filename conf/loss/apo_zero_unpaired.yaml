_target_: nemo_lite.losses.APOZeroUnpairedLoss
beta: 0.1
desirable_weight: 1.0
undesirable_weight: 1.0
