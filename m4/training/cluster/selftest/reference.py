"""The plainest way to the same result: on a CPU, in fp32, a document at a time, through all of the logits."""

import torch
import torch.nn.functional as F

from m4.compat.transformers import set_attention
from m4.config.settings import RunSettings
from m4.data.batching.packing import Row
from m4.families.composed.start import first_model
from m4.models.parts import trainable
from m4.models.vloom import VLOOMForCausalLM
from m4.training.preview import Preview


class Reference:
    def __init__(self, run: RunSettings) -> None:
        self.run = run.model_copy(update={"train": run.train.model_copy(update={"attn_implementation": None})})
        self.model: VLOOMForCausalLM = first_model(self.run, torch.float32)[0]
        set_attention(self.model.config.text_config, "eager")
        self.preview = Preview(self.run)

    def backward(self, rows: list[Row]) -> float:
        """The rows' mean loss, whose gradient is left in the model."""
        segments = [segment for row in rows for segment in row.segments]
        count, total = sum(int(segment.learned.sum()) for segment in segments), 0.0
        for segment in segments:
            ids, learned = torch.from_numpy(segment.ids), torch.from_numpy(segment.learned)[1:]
            pixels = (
                None
                if segment.pixels is None
                else self.preview.encoder.image_processor.normalize(torch.from_numpy(segment.pixels))
            )
            logits = self.model(ids[None], pixel_values=pixels, use_cache=False).logits[0, :-1]
            loss = F.cross_entropy(logits[learned], ids[1:][learned], reduction="sum") / count
            loss.backward()
            total += loss.item()
        return total

    def train(self) -> list[tuple[float, float]]:
        """Each step's loss and gradient norm."""
        settings, weights = self.run.train, list(trainable(self.model).values())
        optimizer = torch.optim.AdamW(weights, settings.lr, (settings.adam_beta1, settings.adam_beta2), weight_decay=0)
        width, steps = settings.global_batch_size, []
        assert settings.steps
        rows = self.preview.rows(width * settings.steps, slots=width)
        for start in range(0, len(rows), width):
            loss = self.backward(rows[start : start + width])
            steps.append((loss, float(torch.nn.utils.clip_grad_norm_(weights, settings.max_grad_norm))))
            optimizer.step()
            optimizer.zero_grad()
        return steps
