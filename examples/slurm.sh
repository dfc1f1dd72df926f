#!/bin/bash
# One `cpl` command on all GPUs of several nodes: `sbatch examples/slurm.sh train --config cpl.toml`.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
# Two minutes before the limit, training saves and stops. Submit the same command to go on.
#SBATCH --signal=TERM@120

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" -m cplcore "$@"
