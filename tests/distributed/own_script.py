"""Run on two ranks: what a user's own script does under ZeRO-3, against the same without it."""

import json
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
from accelerate import DeepSpeedPlugin
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.utils import ContextManagers

from m4 import VLOOMForCausalLM, VLOOMProcessor, smart_tokenizer_and_embedding_resize
from m4.models.loading import shards
from m4.parallel import launch, ranks
from m4.training import utils
from tests.runs import REALLY_SHARDED
from tests.tiny import CONNECTOR, prompt

CONFIG = {"train_batch_size": 2, "zero_optimization": REALLY_SHARDED["zero_optimization"] | {"stage": 3}}


@contextmanager
def zero3(how="HfDeepSpeedConfig", **changes):
    if how == "Init":
        with deepspeed.zero.Init(config_dict_or_path=CONFIG):
            yield
        return
    if how == "plugin":
        alive = DeepSpeedPlugin(hf_ds_config=CONFIG | {"gradient_accumulation_steps": 1}, zero3_init_flag=True)
        alive.set_deepspeed_weakref()
    else:
        alive = HfDeepSpeedConfig(CONFIG | changes)
    yield
    unset_hf_deepspeed_config()


def assert_sharded_copy(model, expected):
    for name, weight in model.named_parameters():
        assert weight.numel() == 0 and weight.ds_tensor.numel() == -(-weight.ds_numel // 2), name
        assert weight.requires_grad == expected.get_parameter(name).requires_grad, name
    whole = {name: shards.read(weight) for name, weight in model.state_dict(keep_vars=True).items()}
    assert_close(whole, expected.state_dict(), rtol=0, atol=0)


def compose(language, encoder, **settings):
    torch.manual_seed(0)
    return VLOOMForCausalLM.from_pretrained_models(
        language, vision_model_name=encoder, alpha_initializer="normal", **CONNECTOR, **settings
    )


def three_ways_in(language, encoder, how, folder):
    expected = compose(language, encoder)
    torch.manual_seed(1)
    random = VLOOMForCausalLM.from_config(expected.config)
    with zero3(how):
        model = compose(language, encoder)
        assert_sharded_copy(model, expected)
        model.save_pretrained(folder)
        torch.distributed.barrier()
        assert_sharded_copy(VLOOMForCausalLM.from_pretrained(folder), expected)
        skeleton = VLOOMForCausalLM.from_pretrained(folder, is_resume=True)
        prefixed = {f"outer.{name}": weight for name, weight in expected.state_dict().items()}
        assert utils.load_state_dict_into_model(skeleton, prefixed, "outer.") == []
        assert_sharded_copy(skeleton, expected)
        torch.manual_seed(1)
        assert_sharded_copy(VLOOMForCausalLM.from_config(expected.config), random)

        assert utils.is_deepspeed_zero_init_enabled()
        with ContextManagers(utils.deepspeed_zero_init_disabled_context_manager()):
            assert not utils.is_deepspeed_zero_init_enabled()
            assert not shards.has_shards(torch.nn.Linear(2, 2))
        assert utils.is_deepspeed_zero_init_enabled()
    assert not utils.is_deepspeed_zero_init_enabled()
    assert_close(VLOOMForCausalLM.from_pretrained(folder).state_dict(), expected.state_dict(), rtol=0, atol=0)


def resizing(language, encoder):
    def grown():
        plain, tokenizer = AutoModelForCausalLM.from_pretrained(language), AutoTokenizer.from_pretrained(language)
        composed = compose(language, encoder)
        for model, words in ((plain, tokenizer), (composed, VLOOMProcessor.for_model(composed).tokenizer)):
            words.add_tokens(["<a>", "<b>", "<c>"])
            smart_tokenizer_and_embedding_resize(words, model, 32)
            assert model.config.get_text_config().vocab_size == 320
        return plain, composed

    expected = grown()
    with zero3():
        for model, whole in zip(grown(), expected, strict=True):
            assert_sharded_copy(model, whole)


def bf16(language, encoder):
    expected = compose(language, encoder, dtype=torch.bfloat16)
    with zero3(bf16={"enabled": True}):
        model = compose(language, encoder, dtype=torch.bfloat16)
    assert_sharded_copy(model, expected)
    assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


def generation_ends_at_different_steps(language, encoder, fusion):
    whole = compose(language, encoder, fusion=fusion)
    batch = prompt(VLOOMProcessor.for_model(whole), ["<image>A photo", "A red"][ranks.rank()])
    stop = whole.generate(**batch, max_new_tokens=8)[0, -7].item() if ranks.is_main() else 1
    expected = whole.generate(**batch, max_new_tokens=8, eos_token_id=stop)
    assert len(set(ranks.gather(expected.shape[1] - batch.input_ids.shape[1]))) == 2
    with zero3():
        engine = deepspeed.initialize(model=compose(language, encoder, fusion=fusion), config=CONFIG)[0]
    assert torch.equal(engine.module.generate(**batch, max_new_tokens=8, eos_token_id=stop), expected)


if __name__ == "__main__":
    pairs, scratch = json.loads(sys.argv[-2]), Path(sys.argv[-1])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with launch.joined(timedelta(seconds=90), even_alone=True):
        deepspeed.init_distributed("gloo", dist_init_required=False)
        for index, pair in enumerate(pairs):
            three_ways_in(*pair, ("HfDeepSpeedConfig", "Init", "plugin")[index % 3], scratch / str(index))
        for pair in pairs[:2]:
            resizing(*pair)
            bf16(*pair)
        for fusion in ("cross_attention", "inline"):
            generation_ends_at_different_steps(*pairs[0], fusion)
        print("all checks passed")
