_target_: nemo_lite.losses.SimPOLoss
beta: 2.0
simpo_gamma: 0.5
label_smoothing: 0.0
