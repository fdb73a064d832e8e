_target_: nemo_lite.losses.EXOPairLoss
beta: 0.1
ld_alpha: null
f_divergence_type: reverse_kl
f_alpha_divergence_coef: 0.5
label_smoothing: 1.0e-3
