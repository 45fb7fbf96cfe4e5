"""A SLURM job for a run: it saves before the time limit or on pre-emption, and requeues itself."""

import hashlib
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from m4 import files
from m4.errors import UsageError
from m4.training.checkpoints.run_folder import check_is_ours
from m4.training.config.settings import RunSettings

CPUS_PER_GPU = 8


def job_script(run: RunSettings, arguments: Sequence[str], workdir: str, python: str) -> str:
    """`arguments` are those of `vloom train`. Only `slurm.setup` is shell; every other value stays text."""
    slurm, folder = run.slurm, run.train.output_dir
    limit = _seconds(slurm.time) if slurm.time else 0
    cpus = slurm.cpus_per_node or CPUS_PER_GPU * slurm.gpus_per_node
    options = {
        "job-name": slurm.job_name or Path(folder).name,
        "output": f"{folder.replace('%', '%%')}/slurm/%j.log",
        "open-mode": "append",
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.ranks_per_node,
        "gpus-per-node": slurm.gpus_per_node,
        "cpus-per-task": max(1, cpus // slurm.ranks_per_node) if cpus else None,
        "mem": slurm.memory,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "requeue": True,
        # A short job must not spend most of its time being told to stop.
        "signal": f"B:USR1@{min(slurm.save_seconds, limit // 3 or slurm.save_seconds)}",
    }
    environment = Environment(
        loader=PackageLoader("m4.training.cluster", "."), trim_blocks=True, undefined=StrictUndefined
    )
    environment.filters["quote"] = shlex.quote
    return environment.get_template("job.sbatch.jinja").render(
        directives=[_directive(name, value) for name, value in (options | slurm.options).items() if value],
        workdir=workdir,
        setup=slurm.setup,
        run=folder,
        arguments=arguments,
        python=python,
        ranks_per_node=slurm.ranks_per_node,
        max_requeues=slurm.max_requeues,
        max_fault_requeues=slurm.max_fault_requeues,
        master_port=slurm.master_port,
    )


def write_job(run: RunSettings, config: Path, overrides: Sequence[str]) -> Path:
    """The job keeps a copy of the config, so that editing yours does not change one that is queued."""
    content, overrides = config.read_bytes(), [*overrides, *(["--trust-remote-code"] if run.trusted else [])]
    name = hashlib.sha256(content + repr((overrides, run.slurm)).encode()).hexdigest()[:8]
    folder = Path(run.train.output_dir, "slurm")
    check_is_ours(folder.parent)
    script = job_script(run, [str(folder.absolute() / f"{name}.yaml"), *overrides], str(Path.cwd()), sys.executable)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.yaml").write_bytes(content)
    files.write_text(folder / f"{name}.sbatch", script)
    return folder / f"{name}.sbatch"


def submit(script: Path) -> str:
    """Returns the job's id."""
    try:
        result = subprocess.run(
            ["sbatch", "--parsable", script.absolute()], capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        raise UsageError(f"sbatch is not on the PATH. On the cluster, submit {script}.") from None
    if result.returncode:
        raise UsageError(f"sbatch refused {script}: {result.stderr.strip()}")
    return result.stdout.strip().partition(";")[0]


def _directive(name: str, value: object) -> str:
    text = str(value)
    if value is True:
        return f"--{name}"
    if not text.isprintable():
        raise UsageError(f"sbatch's --{name} cannot hold a line break or a control character: {text!r}.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return f"--{name}={text}"


def _seconds(time: str) -> int:
    """SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
