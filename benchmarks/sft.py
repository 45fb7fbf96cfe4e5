"""TRL's `SFTTrainer` with its fastest settings, and otherwise set up as our run is."""

import datasets
import torch
import transformers as hf
from trl import SFTConfig, SFTTrainer

from benchmarks.shared import Setting
from benchmarks.speed import SAMPLES_PER_STEP, TURNS


def train_trl(
    setting: Setting, name: str, processor: hf.ProcessorMixin, samples: list[dict], batch: int, lr: float
) -> None:
    class Clock(hf.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            self.started = setting.now()

        def on_log(self, *_: object, logs: dict, **__: object) -> None:
            seconds = setting.now() - self.started
            setting.report({"loss": logs["loss"], "seconds": seconds, "peak_gib": setting.peak_gib()})
            self.started = setting.now()

    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    for key, weight in model.get_encoder(modality="image").named_parameters():
        weight.requires_grad_("merger" in key)
    # Or accumulation would average the micro-batches' means, which is another loss.
    model.accepts_loss_kwargs = True
    on_gpu = setting.device == "cuda"
    fastest = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": SAMPLES_PER_STEP // batch,
        "activation_checkpointing": False,
        "optim": "adamw_torch_fused",
        "pad_to_multiple_of": None,
        "dataloader_num_workers": 4 * on_gpu,
    }
    as_ours = {"learning_rate": lr, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "max_steps": TURNS}
    as_ours |= {"train_sampling_strategy": "sequential", "max_length": None, "bf16": on_gpu, "use_cpu": not on_gpu}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    SFTTrainer(
        model,
        SFTConfig(str(setting.scratch / "runs/trl"), **fastest, **as_ours, **quiet),
        train_dataset=datasets.Dataset.from_list(samples).cast_column("image", datasets.Image()),
        processing_class=processor,
        callbacks=[Clock()],
    ).train()
