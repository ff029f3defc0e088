#!/bin/bash
# Runs the kernel benchmarks on one GPU. From the root of a checkout, with your Python environment active:
#
#   sbatch --gpus-per-node 1 launch/kernels.sbatch [--out DIR] [--seconds N]
#
#SBATCH --job-name=monet-kernels
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=20
#SBATCH --no-requeue
set -euo pipefail
: "${SLURM_JOB_ID:?submit this with sbatch}"
[[ -f kernels/benchmarks/run.py ]] || { echo "Submit this from the root of a monet-ds checkout." >&2; exit 2; }

scratch=$(mktemp -d "${SLURM_TMPDIR:-/tmp}/monet-ds.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$scratch/triton}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$scratch/inductor}
export PYTHONPATH=$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}

"${MONET_DS_PYTHON:-python}" -u kernels/benchmarks/run.py "$@"
