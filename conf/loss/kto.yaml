_target_: nemo_lite.losses.KTOLoss
beta: 0.1
desirable_weight: 1.0
undesirable_weight: 1.0
