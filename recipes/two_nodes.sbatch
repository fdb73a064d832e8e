#!/bin/bash
# sbatch recipes/two_nodes.sbatch data.train=chats.jsonl output_dir=/shared/runs/sft
#
# Submit it from the project's root. The arguments are overrides, and output_dir must be on a file system that both
# nodes share. The job survives pre-emption and its time limit: resume=auto goes on from the last checkpoint.
#SBATCH --job-name=nemo-lite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600

srun --kill-on-bad-exit=1 .venv/bin/nemo-lite train experiment=sft_30b_a3b_2nodes resume=auto "$@" &
ranks=$!

# Ten minutes before the time limit, the ranks are told to save, and the job is queued again.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"; wait "$ranks"; scontrol requeue "$SLURM_JOB_ID"' USR1
# On pre-emption the ranks get SIGTERM too, and SLURM queues the job again. The script stays until they have saved.
trap 'wait "$ranks"' TERM
wait "$ranks"
