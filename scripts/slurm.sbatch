#!/usr/bin/env bash
# sbatch scripts/slurm.sbatch -c pretrain [further arguments of `point2vec fit`]
# Add your partition and account. Keep --ntasks-per-node equal to the GPUs a node.
#SBATCH --job-name=point2vec
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=5
#SBATCH --time=24:00:00
# Two minutes before the time limit, save and requeue. The requeued job continues the run.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

source .venv/bin/activate
# In Slurm 22.05 to 23.11, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit=1 --cpus-per-task "$SLURM_CPUS_PER_TASK" python -m point2vec fit "$@" \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
