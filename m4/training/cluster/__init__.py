"""Before a run on a cluster: its memory plan, its SLURM job and the self-test."""
