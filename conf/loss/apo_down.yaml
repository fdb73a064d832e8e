_target_: nemo_lite.losses.APODownLoss
beta: 0.1
ld_alpha: null
