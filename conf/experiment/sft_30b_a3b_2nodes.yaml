# @package _global_
# sbatch recipes/two_nodes.sbatch data.train=chats.jsonl output_dir=/shared/runs/sft
# SFT of all weights of Qwen3-30B-A3B on long rows, on two nodes with eight GPUs of 80 GB each. Its memory is
# planned, and not measured.
defaults:
  - sft

model:
  path: Qwen/Qwen3-30B-A3B
data:
  max_length: 32768
  global_batch_size: 128
parallel:  # CP and EP stay within a node, so only DP's gradients and weights cross the network.
  cp: 4
  ep: 8
trainer:
  devices: 8
  num_nodes: 2
