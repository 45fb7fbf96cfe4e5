"""Three learning rates on records in memory, as a notebook would try them. Each `# %%` begins a cell.

python examples/sweep.py [a.b=VALUE]...
"""

# %%
import sys
from typing import Any

import numpy as np
from PIL import Image

import m4

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
# A notebook has no arguments of its own.
OVERRIDES = [] if "ipykernel" in sys.modules else sys.argv[1:]


def records(count: int, seed: int) -> list[dict[str, Any]]:
    colours = np.random.default_rng(seed).choice(COLOURS, count).tolist()
    return [{"image": Image.new("RGB", (64, 64), colour), "text": f"It is {colour}."} for colour in colours]


def tilt(image: Image.Image, chance: np.random.Generator) -> Image.Image:
    return image.rotate(chance.uniform(-20, 20))


class CountImages(m4.Callback):
    """Adds a running total to the metrics, and keeps it when the run is resumed."""

    total = 0

    def on_step(self, run: Any, metrics: dict[str, Any]) -> None:
        self.total += metrics["images"]
        metrics["images_so_far"] = self.total

    def state_dict(self) -> int:
        return self.total

    def load_state_dict(self, state: int) -> None:
        self.total = state


# %%
config = {
    "model": {
        "language_model_name": "HuggingFaceTB/SmolLM2-135M",
        "vision_model_name": "facebook/dinov2-small",
        "image_size": 56,
        "fusion": "inline",
        "resampler_n_latents": 2,
        "resampler_depth": 1,
    },
    "data": {"seq_len": 48, "train": records(96, seed=0), "validation": records(12, seed=1), "augment": tilt},
    "train": {"epochs": 2, "global_batch_size": 2, "validate_every": 8, "keep_best": "val_loss"},
}
results = {
    rate: m4.train(
        config, f"train.lr={rate}", f"train.output_dir=runs/sweep/{rate}", *OVERRIDES, callbacks=[CountImages()]
    )
    for rate in (1e-4, 5e-4, 2e-3)
}

# %%
finished = {rate: result for rate, result in results.items() if result.status == "finished"}
losses = {
    rate: min(row["val_loss"] for row in result.metrics if "val_loss" in row) for rate, result in finished.items()
}
print("Lowest validation loss for each rate:", losses)
if losses:
    model, processor = m4.load(finished[min(losses, key=losses.get)].best)
    batch = processor(text="<image>", images=Image.new("RGB", (64, 64), "purple"), return_tensors="pt").to(model.device)
    print(processor.decode(model.generate(**batch, max_new_tokens=8)[0, batch["input_ids"].shape[1] :]))
