#!/bin/bash
# Qualifies hosts for jax_ep. Submit it from a shell whose `python` has jax_ep installed:
#
#     sbatch examples/selftest.sbatch
#     sbatch --nodes=16 --partition=gpu examples/selftest.sbatch --quick
#
# Arguments go to `python -m jax_ep selftest`. The job fails if that does, and its output ends with
# the summary.
#
#SBATCH --job-name=jax_ep-selftest
#SBATCH --output=jax_ep-selftest-%j.out
#SBATCH --nodes=2
# One task for each GPU. Not --gpus-per-task, which can hide a task's NVLink peers from it.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=02:00:00

set -euo pipefail

# Compiling is most of the time, so the tasks may use all of a host's cores. --timeout is below
# --time, to leave room for a summary. The logs' folder need not be shared.
srun --cpu-bind=none --distribution=block python -m jax_ep selftest \
  --timeout=110min --log-dir="jax_ep-selftest-$SLURM_JOB_ID" "$@"
