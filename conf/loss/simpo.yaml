_target_: nemo_lite.losses.SimPOLoss
beta: 0.1
simpo_gamma: 0.5
label_smoothing: 0.0
