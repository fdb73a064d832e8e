# task=dpo loss=mix '+loss.weights={sigmoid:1.0,hinge:0.5}'
_target_: nemo_lite.losses.MixLoss
weights: {}
beta: 0.1
# These go to the members that have them; null leaves each its own default.
ld_alpha: null
f_divergence_type: null
f_alpha_divergence_coef: null
label_smoothing: null
discopop_tau: null
simpo_gamma: null
