#!/bin/bash
# Runs a script under torchrun, one task a node. The arguments go to torchrun, after those of the rendezvous.
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 --time=4:00:00 recipes/torchrun.sbatch \
#       --nproc-per-node=8 -m lit_cp fit --config configs/8b-1m.yaml
#
# Five minutes before the time limit the job writes a checkpoint and requeues itself; it then goes on from there.
#SBATCH --job-name=lit-cp
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

PATH=$PATH:$SLURM_SUBMIT_DIR/.venv/bin
export PYTHONUNBUFFERED=1
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((15000 + SLURM_JOB_ID % 10000))}

# torchrun would die of the warning, and take the ranks along before they save. So each task passes it round torchrun.
task() {
  trap '' USR1
  torchrun --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" "$@" &
  agent=$!
  trap 'pkill -USR1 -P "$agent"' USR1
  trap 'kill -TERM "$agent"' TERM
  while kill -0 "$agent" 2>/dev/null; do wait "$agent"; done # a signal ends each wait
  wait "$agent"
}
exec srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  bash -c "$(declare -f task); task \"\$@\"" lit-cp-task "$@"
