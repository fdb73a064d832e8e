_target_: nemo_lite.losses.NLLLoss
