#!/usr/bin/env bash
# sbatch scripts/predict.sbatch MODEL TILES OUTPUT [further arguments of `point2vec predict`]
# Add your partition and account. Submit it again to finish what a time limit has cut off.
#SBATCH --job-name=point2vec-predict
#SBATCH --array=1-16
#SBATCH --cpus-per-task=4
#SBATCH --mem=3G
#SBATCH --time=12:00:00
set -euo pipefail

shards=16 # as in --array above. It stays the same when only some are submitted again.
source .venv/bin/activate
exec python -m point2vec predict "$1" "$2" -o "$3" "${@:4}" --resume \
    --shard "$SLURM_ARRAY_TASK_ID/$shards" --json "$3/report-$SLURM_ARRAY_TASK_ID.json"
