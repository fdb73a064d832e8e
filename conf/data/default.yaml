train: null  # the task's bundled sample
val: null
test: null
val_fraction: null
encoding: utf-8-sig
columns: {}
sample_by: line  # for .txt files
weights: null  # one for each source of train
max_rows: null  # of each source
max_length: null  # the model's context
overlong: drop
max_left_out: 0.5  # a source that loses a larger share of its rows is an error
bad_rows: error
chat_template: null
chat_template_kwargs: {}
train_on: assistant
num_workers: null  # processes that tokenize; follows the cores and the rows
shuffle: true
global_batch_size: ${oc.select:unset.global_batch_size,32}  # predict heeds only one that is given
padding_free: true
share_prompt: true
micro_batch_tokens: null  # 8192 on a GPU, 2048 on a CPU
micro_batch_size: null
pad_seq_length_to_mult: null  # computed from the layout
