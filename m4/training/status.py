"""How a launch ends, and the files that ask for it and tell of it."""

STOP_FILE = "STOP"
# Why the last launch ended, for job scripts: a launcher's exit status says too little.
STATUS_FILE = "status"
# `stopped` is a person's wish. `interrupted` means that the run should be started again.
FINISHED, STOPPED, INTERRUPTED = "finished", "stopped", "interrupted"
