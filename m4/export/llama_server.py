"""Running llama.cpp's server on this machine for a moment, and asking it by the OpenAI protocol."""

import base64
import io
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from huggingface_hub.utils import httpx
from PIL import Image

from m4.errors import UsageError
from m4.processing.processor import VLOOMProcessor

MODEL, PROJECTOR = "model.gguf", "mmproj.gguf"
SECONDS = 600


def command(folder: Path, processor: VLOOMProcessor) -> list[str]:
    """The files do not hold the model's limits on an image's tokens."""
    limits = "--image-min-tokens", "1", "--image-max-tokens", str(processor.image_processor.settings.max_tokens)
    return ["llama-server", "--model", str(folder / MODEL), "--mmproj", str(folder / PROJECTOR), "--jinja", *limits]


@contextmanager
def running(folder: Path, processor: VLOOMProcessor) -> Iterator[str]:
    """Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "4096", "--parallel", "1", "--no-warmup"
    with (
        TemporaryFile() as log,
        subprocess.Popen([*command(folder, processor), *options], stdout=log, stderr=log) as server,
    ):
        try:
            address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + SECONDS
            while not _is_ready(address):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    errors = [
                        line for line in log.read().decode(errors="replace").splitlines() if "error" in line.lower()
                    ]
                    raise UsageError(f"llama-server did not start: {next(iter(errors), 'it gave no reason')}")
                time.sleep(0.1)
            yield address
        finally:
            server.kill()


def ask(address: str, image: Image.Image, question: str, **options: Any) -> dict[str, Any]:
    image.save(file := io.BytesIO(), "PNG")
    link = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    content = [{"type": "image_url", "image_url": link}, {"type": "text", "text": question}]
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0} | options
    answer = httpx.post(f"{address}/v1/chat/completions", json=request, timeout=SECONDS, trust_env=False)
    if answer.is_error:
        raise UsageError(f"llama-server refuses a chat: {answer.text:.300}")
    return answer.json()


def _is_ready(address: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/health", trust_env=False).is_success
    return False
