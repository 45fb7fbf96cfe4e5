#!/bin/bash
# What `vloom submit` writes, to copy and edit. Keep `run` equal to the config's train.output_dir, and make
# its slurm/ folder before you submit: SLURM does not create the folder of a log.
#SBATCH --job-name=idefics-9b
#SBATCH --output=runs/idefics-9b/slurm/%j.log
#SBATCH --open-mode=append
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@900

cd . || exit 1
run=runs/idefics-9b
arguments=(configs/idefics-9b.yaml)
deepspeed=deepspeed
ranks_per_node=8
max_requeues=100
master_port=$((20000 + SLURM_JOB_ID % 9000))

mkdir -p "$run/slurm"
hostfile=$run/slurm/hosts-$SLURM_JOB_ID
scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/ slots=$ranks_per_node/" >"$hostfile"
read -r first_node _ <"$hostfile"
master_addr=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# Near the time limit, ask the ranks to save. A request left by the job before this one is void.
rm -f "$run/status"
if grep -qsx interrupted "$run/STOP"; then rm "$run/STOP"; fi
trap '[ -e "$run/STOP" ] || echo interrupted >"$run/STOP"' USR1 TERM

# The launcher must outlive pre-emption's SIGTERM, or its ranks die before they have saved.
srun --ntasks-per-node=1 --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    bash -c 'trap "" USR1 TERM; exec "$0" --node_rank "$SLURM_NODEID" "$@"' \
    "$deepspeed" --no_ssh --hostfile "$hostfile" --master_addr "$master_addr" --master_port "$master_port" \
    --module m4 train "${arguments[@]}" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done

# The launcher can exit with 0 when its ranks were killed, so the run says for itself how it ended.
case $(cat "$run/status" 2>/dev/null) in
finished | stopped) ;;
interrupted)
    if [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" != RUNNING ]; then
        echo "Saved. The job was cancelled, or SLURM is requeueing it."
    elif ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Saved, but not requeued: the job has restarted $max_requeues times." >&2
        exit 1
    fi
    ;;
*)
    echo "The run failed, and is not requeued. Submit it again to resume." >&2
    exit 1
    ;;
esac
