_target_: nemo_lite.losses.UDPOLoss
beta: 0.1
ld_alpha: null
f_divergence_type: reverse_kl
f_alpha_divergence_coef: 0.5
label_smoothing: 0.4444444444444444  # 4/9; the share of flipped labels; at 0 this is loss=sigmoid
