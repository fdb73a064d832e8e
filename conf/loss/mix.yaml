# task=dpo loss=mix '+loss.weights={sigmoid:1.0,hinge:0.5}'
_target_: nemo_lite.losses.MixLoss
weights: {}
# These go to the members that have them; null leaves each its own default.
beta: ${nemo_lite.mix_beta:${.weights}}  # 0.1, or null if simpo is a member
ld_alpha: null
f_divergence_type: null
f_alpha_divergence_coef: null
label_smoothing: ${nemo_lite.mix_smoothing:${.weights}}  # null, or the default of robust or udpo
discopop_tau: null
simpo_gamma: null
