_target_: nemo_lite.losses.ClassificationLoss
