auto: false  # see auto.yaml
tp: 1
cp: 1
pp: 1
vpp: 1  # the chunks of layers on each pipeline stage
gtp: 1
ep: 1
expert_tp: 1
sequence_parallel: null  # on when tp > 1
order: [tp, cp, gtp, dp, pp]  # neighbouring ranks differ in the first axis
groups: {}
group_builder: grid
all_reduce: native
overlap_grad_reduce: true
overlap_param_gather: null  # as the key above
timeout_minutes: 30
