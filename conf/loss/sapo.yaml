_target_: nemo_lite.losses.SAPOLoss
sapo_temperature_pos: 1.0
sapo_temperature_neg: 1.05
beta: 0.0
