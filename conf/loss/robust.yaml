_target_: nemo_lite.losses.RobustLoss
beta: 0.1
ld_alpha: null
f_divergence_type: reverse_kl
f_alpha_divergence_coef: 0.5
label_smoothing: 0.1  # the share of flipped labels; at 0 this is loss=sigmoid
