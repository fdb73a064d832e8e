_target_: nemo_lite.losses.BCOPairLoss
beta: 0.1
ld_alpha: null
