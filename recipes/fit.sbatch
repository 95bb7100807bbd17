#!/bin/bash
# Runs `lit-cp fit` on a config, one task a GPU. Further arguments go to `lit-cp fit`.
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=4:00:00 \
#       recipes/fit.sbatch configs/8b-1m.yaml
#
# Five minutes before the time limit the job writes a checkpoint and requeues itself; it then goes on from there.
# Submit it from a shell that has lit-cp on its PATH, or from a checkout that has a .venv.
#SBATCH --job-name=lit-cp
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

config=${1:?give a config: sbatch recipes/fit.sbatch CONFIG [ARGS]}
shift
PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
export PYTHONUNBUFFERED=1

# srun does not inherit --cpus-per-task. Without it, the tasks share out the CPUs that the job has on its smallest node.
counts() { tr , '\n' <<<"$1" | cut -d '(' -f 1 | sort -n; }
cpus=$(($(counts "$SLURM_JOB_CPUS_PER_NODE" | sed -n 1p) / $(counts "$SLURM_TASKS_PER_NODE" | tail -n 1)))
cpus=${SLURM_CPUS_PER_TASK:-$((cpus > 0 ? cpus : 1))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}

# The warning signal is ignored until lit-cp can answer it.
exec srun --kill-on-bad-exit --cpus-per-task="$cpus" sh -c 'trap "" USR1; exec "$@"' sh \
  lit-cp fit --config "$config" --ckpt_path last "$@"
