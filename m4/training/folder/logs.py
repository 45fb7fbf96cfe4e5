"""A run's logs: a line for each step, each bad record and each sample answer."""

import json
from pathlib import Path
from typing import Any

from m4.old_secrets import OldSecrets

METRICS_FILE = "metrics.jsonl"
SKIPPED_FILE = "skipped.jsonl"
SAMPLES_FILE = "samples.jsonl"


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log; a killed run may have left half of one."""
    text = path.read_text("utf-8", errors="replace") if path.exists() else ""
    whole = (line for line in text.split("\n")[:-1] if line.startswith("{") and line.endswith("}"))
    return list(map(OldSecrets(path.parent).line, map(json.loads, whole)))
