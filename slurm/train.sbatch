#!/bin/bash
# What `vloom submit` writes, to copy and edit. Keep `run` equal to the config's train.output_dir, and make
# its slurm/ folder before you submit: SLURM does not create the folder of a log.
#SBATCH --job-name=idefics-9b
#SBATCH --output=runs/idefics-9b/slurm/%j.log
#SBATCH --open-mode=append
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@900

cd . || exit 1
run=runs/idefics-9b
arguments=(configs/idefics-9b.yaml)
python=python
ranks_per_node=8
max_requeues=100
max_fault_requeues=3
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000))

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR
# Left by a launcher in the shell that submitted the job, these would be taken for this job's.
unset RANK WORLD_SIZE LOCAL_RANK
mkdir -p "$run/slurm"
faults=$run/slurm/fault-$SLURM_JOB_ID

# What the job before this one left is void.
if grep -qsxE 'finished|stopped|interrupted|faulted' "$run/status"; then rm "$run/status"; fi
if grep -qsx interrupted "$run/STOP"; then rm "$run/STOP"; fi
# Near the time limit, ask the ranks to save.
trap '[ -e "$run/STOP" ] || echo interrupted >"$run/STOP"' USR1 TERM

# Each rank is a task of SLURM's own. It sees the job's GPUs as SLURM numbers them, it has the whole grace period
# after a SIGTERM, and its death ends the others.
srun --ntasks-per-node="$ranks_per_node" --kill-on-bad-exit=1 --wait=0 \
    ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} "$python" -u -m m4 train "${arguments[@]}" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done

requeue() {
    if [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" != RUNNING ]; then
        echo "The job was cancelled, or SLURM is requeueing it."
    elif ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The job is not requeued: it has restarted $max_requeues times." >&2
        exit 1
    fi
}

status=$(cat "$run/status" 2>/dev/null)
ls "$run/slurm" >/dev/null 2>&1 || status=faulted
case $status in
finished | stopped) rm -f "$faults"-* ;;
interrupted)
    rm -f "$faults"-*
    requeue
    ;;
faulted)
    # Empty files count them, since the disk may be full.
    touch "$faults-${SLURM_RESTART_COUNT:-0}"
    counted=("$faults"-*)
    if ((${#counted[@]} > max_fault_requeues)); then
        echo "The job is not requeued: storage or the network has failed ${#counted[@]} times in a row." >&2
        exit 1
    fi
    requeue
    ;;
*)
    echo "The run failed, and is not requeued. Submit it again to resume." >&2
    exit 1
    ;;
esac
