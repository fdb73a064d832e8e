_target_: nemo_lite.losses.DFTLoss
