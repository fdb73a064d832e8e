_target_: nemo_lite.losses.ORPOLoss
beta: 0.1
