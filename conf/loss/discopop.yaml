_target_: nemo_lite.losses.DiscoPOPLoss
beta: 0.1
ld_alpha: null
f_divergence_type: reverse_kl
f_alpha_divergence_coef: 0.5
discopop_tau: 0.05
