_target_: nemo_lite.losses.BradleyTerryLoss
center_rewards_coefficient: null
