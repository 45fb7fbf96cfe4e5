"""What the cases have in common: the random Idefics, our runs, and the same documents for the peer."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf

from m4.models.language import tokens
from m4.training.config.settings import RunSettings
from m4.training.logs import read_lines
from m4.training.memory import peak_gib
from m4.training.preview import Preview
from m4.training.run import train
from m4.training.schedule import lr_factor


@dataclass(frozen=True)
class Setting:
    data: Path
    scratch: Path
    device: str

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def peak_gib(self) -> float:
        return peak_gib(torch.device(self.device))

    def run(self, name: str, model: dict, data: dict, **train: object) -> RunSettings:
        precision = "bf16" if self.device == "cuda" else "fp32"
        common = {"output_dir": str(self.scratch / "runs" / name), "precision": precision, "weight_decay": 0}
        return RunSettings.parse({"model": model, "data": data, "train": common | train})


def save_idefics(setting: Setting) -> dict:
    """Random Idefics models of SmolLM2-135M's size with a ViT-S/14, one for each number of latents."""
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M", pad_token="<|endoftext|>")
    # IDEFICS hides a picture after EOS, which this tokenizer also uses as BOS; no picture comes before that.
    tokens.add_tokens(tokenizer, (tokens.BOUNDARY, tokens.IMAGE), ())
    for latents in (32, 64):
        torch.manual_seed(0)
        config = hf.IdeficsConfig(
            vocab_size=49152,
            additional_vocab_size=2,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
            bos_token_id=0,
            eos_token_id=0,
            # The padding row starts at zero, where RMS norms overflow the gradient, so it must not be BOS.
            pad_token_id=2,
            cross_layer_interval=5,
            alpha_initializer="ones",
            use_resampler=True,
            vision_config={
                "embed_dim": 384,
                "intermediate_size": 1536,
                "num_hidden_layers": 12,
                "num_attention_heads": 6,
            },
            perceiver_config={
                "resampler_n_latents": latents,
                "resampler_depth": 2,
                "resampler_n_heads": 6,
                "resampler_head_dim": 64,
            },
        )
        for part in (hf.IdeficsForVisionText2Text(config), tokenizer):
            part.save_pretrained(setting.scratch / f"idefics-{latents}")
    return {}


def picture_mask(ids: torch.Tensor, image_id: int, pictures: int) -> torch.Tensor:
    """Idefics' `image_attention_mask`: each token sees its row's latest picture."""
    return ((ids == image_id).cumsum(1) - 1)[..., None] == torch.arange(pictures, device=ids.device)


def train_ours(run: RunSettings) -> dict:
    train(run)
    lines = read_lines(Path(run.train.output_dir, "metrics.jsonl"))
    keys = ("loss", "tokens", "learned_tokens", "seconds", "data_seconds", "mfu")
    return {key: [line[key] for line in lines] for key in keys} | {"peak_gib": lines[-1]["peak_gib"]}


def train_peer(setting: Setting, run: RunSettings, model: torch.nn.Module, batch_size: int, image_inputs) -> dict:
    """A plain loop over the documents of our steps. They are decoded and tokenised outside the timing."""
    preview, width = Preview(run), run.train.global_batch_size
    rows, encoder = preview.rows(width * run.train.steps, lanes=width), preview.encoder
    trained = [weight for weight in model.to(setting.device).train().parameters() if weight.requires_grad]
    for weight in trained:
        weight.data = weight.data.float()
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0, fused=True)
    result: dict = {"loss": [], "tokens": [], "seconds": []}
    for step in range(run.train.steps):
        documents = [segment for row in rows[step * width : (step + 1) * width] for segment in row.segments]
        batches = [_padded(documents[i : i + batch_size], encoder) for i in range(0, len(documents), batch_size)]
        learned, total = sum(int(document.learned.sum()) for document in documents), 0.0
        started = setting.now()
        for batch in batches:
            ids, mask, labels, pixels = (tensor.to(setting.device) for tensor in batch)
            with torch.autocast(setting.device, torch.bfloat16, enabled=setting.device == "cuda"):
                logits = model(ids, attention_mask=mask, use_cache=False, **image_inputs(ids, pixels)).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum") / learned
            del logits
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = run.train.lr * lr_factor(run.train, step + 1)
        optimizer.step()
        optimizer.zero_grad()
        result["seconds"].append(setting.now() - started)
        result["loss"].append(total)
        result["tokens"].append(sum(len(document.ids) for document in documents))
    return result | {"peak_gib": setting.peak_gib()}


def _padded(documents: list, encoder) -> tuple[torch.Tensor, ...]:
    length, size = max(len(document.ids) for document in documents), encoder.images.settings.size
    ids = torch.full((len(documents), length), encoder.pad_id)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    most = max(1 if document.pixels is None else len(document.pixels) for document in documents)
    pixels = torch.zeros(len(documents), most, 3, size, size)
    for row, document in enumerate(documents):
        own = torch.from_numpy(document.ids)
        ids[row, : len(own)], mask[row, : len(own)] = own, 1
        labels[row, : len(own) - 1] = own.masked_fill(~torch.from_numpy(document.learned), -100)[1:]
        if document.pixels is not None:
            pixels[row, : len(document.pixels)] = encoder.images.normalize(torch.from_numpy(document.pixels))
    return ids, mask, labels, pixels
