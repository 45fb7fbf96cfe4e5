from pathlib import Path
from typing import Annotated

import typer

from m4.cli.options import MaxTiles, Model


def generate(
    model: Model,
    image: Annotated[list[Path] | None, typer.Option(help="A picture; repeat it for several.")] = None,
    prompt: Annotated[str, typer.Option(help="Text with <image> for each picture; without any, they go first.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Ask the prompt through the chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest continuation.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    num_beams: Annotated[int, typer.Option(min=1, help="Beam search, which cannot stream.")] = 1,
    seed: Annotated[int, typer.Option(help="For sampling.")] = 0,
    max_tiles: MaxTiles = None,
) -> None:
    """Continue a prompt, and print the continuation alone."""
    import torch
    from transformers import TextStreamer

    from m4.errors import UsageError
    from m4.models.language.tokens import IMAGE
    from m4.processing.chat import content_of
    from m4.processing.images import load_image
    from m4.training.checkpoints.as_model import load_for_inference

    pictures = [load_image(path) for path in image or []]
    if not pictures and not prompt:
        raise UsageError("Give --image, --prompt or both.")
    loaded, processor = load_for_inference(model, max_tiles)
    text = prompt if IMAGE in prompt else IMAGE * len(pictures) + prompt
    if chat:
        text = processor.apply_chat_template(
            [{"role": "user", "content": content_of(text)}], add_generation_prompt=True
        )
    batch = processor(text=text, images=pictures, return_tensors="pt").to(loaded.device)
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer = TextStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True) if num_beams == 1 else None
    output = loaded.generate(**batch, **sampling, max_new_tokens=max_new_tokens, num_beams=num_beams, streamer=streamer)
    if streamer is None:
        print(processor.decode(output[0, batch["input_ids"].shape[1] :], skip_special_tokens=True))
