_target_: nemo_lite.losses.SPPOHardLoss
beta: 0.1
ld_alpha: null
