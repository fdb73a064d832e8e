_target_: nemo_lite.losses.NCAPairLoss
beta: 0.1
ld_alpha: null
