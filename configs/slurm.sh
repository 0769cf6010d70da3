#!/bin/bash
# sbatch --nodes 2 configs/slurm.sh configs/internvl3_5-30b-a3b.json --meta_path my/meta.json --output_dir out
#
# Half an hour before the time limit Slurm signals this script. The job then saves at the end of its step and stops, and
# the script queues it again. A requeued job resumes from its newest checkpoint, even with --overwrite_output_dir True.
# That half hour must cover a step and a save; raise the number after the @ if it does not. In case it fails, the job
# also saves every hour (--save_minutes). docs/launching.md says how to cancel a job and keep its work.
#SBATCH --job-name=lockstep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@1800
#SBATCH --requeue
#SBATCH --open-mode=append

cores=${SLURM_CPUS_PER_TASK:-1}
LOCKSTEP_SECRET=$(head -c 24 /dev/urandom | base64)
export LOCKSTEP_SECRET OMP_NUM_THREADS=$cores

# NCCL must see all of a node's GPUs. --wait ends a rank that is left behind when the others have exited.
srun --mpi=none --cpus-per-task="$cores" --gpu-bind=none --wait=90 "${LOCKSTEP:-lockstep}" train --device cuda "$@" &
launcher=$!

# srun passes SIGUSR1 on to the ranks. SIGTERM goes to them too, and this script must last until they have saved.
trap 'out_of_time=1; kill -USR1 "$launcher"' USR1
trap : TERM
# A signal also ends `wait` early, so wait until the launcher is gone.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?

if [[ -n ${out_of_time:-} && $status -eq 0 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
