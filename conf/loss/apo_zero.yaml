_target_: nemo_lite.losses.APOZeroLoss
beta: 0.1
ld_alpha: null
