"""The ways in to a model."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from m4 import DecoupledEmbedding, VLOOMConfig, VLOOMForCausalLM, VLOOMPreTrainedModelBase
from m4.errors import UsageError
from tests.tiny import CONNECTOR, GATED, TOKENS, TOWER, make_tokenizer, prompt


def test_config_as_an_object_a_string_or_a_path_and_keywords_over_it(backbones, tmp_path):
    config = VLOOMConfig(vision_model_name=backbones.vision(), alpha_initializer="zeros", **CONNECTOR)
    config.save_pretrained(tmp_path)
    expected = backbones.compose()[0].state_dict()
    for given in (config, str(tmp_path), tmp_path, tmp_path / "config.json"):
        torch.manual_seed(0)
        model = VLOOMForCausalLM.from_pretrained_models(backbones.language(), config=given, alpha_initializer="ones")
        assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert config.text_config is None and config.alpha_initializer == "zeros"


@pytest.mark.parametrize("params", [{"layer_norm_eps": 0.5}, '{"layer_norm_eps": 0.5}', "{'layer_norm_eps': .5,}"])
def test_params_as_a_dict_json_or_a_literal(backbones, params):
    assert backbones.compose(vision_model_params=params)[0].vision_model.layernorm.eps == 0.5


def test_params_are_never_evaluated(backbones, tmp_path):
    with pytest.raises(UsageError, match="Python literal"):
        backbones.compose(vision_model_params=f"dict(a=open({str(tmp_path / 'ran')!r}, 'w'))")
    assert not (tmp_path / "ran").exists()


def test_a_skeleton_reads_no_weights(backbones, tmp_path):
    model, processor = backbones.compose("gemma2")
    model.config.save_pretrained(tmp_path)
    skeleton = VLOOMForCausalLM.from_pretrained(tmp_path, is_resume=True)
    skeleton.load_state_dict(model.state_dict())
    batch = prompt(processor, "<image>A photo")
    assert_close(skeleton(**batch).logits, model(**batch).logits, rtol=0, atol=0)
    config = VLOOMConfig(vision_model_name=backbones.vision(), **CONNECTOR)
    from_names = VLOOMForCausalLM.from_pretrained(backbones.language("gemma2"), config=config, is_resume=True)
    assert from_names.state_dict().keys() == model.state_dict().keys()
    with pytest.raises(UsageError, match="is_resume and new_model"):
        VLOOMForCausalLM.from_pretrained(tmp_path, is_resume=True, new_model=True)


@pytest.mark.parametrize("keyword", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("fusion", ["cross_attention", "inline"])
def test_the_dtype_is_honoured_on_every_way_in(backbones, keyword, fusion, tmp_path):
    model, processor = backbones.compose(fusion=fusion)
    model.save_pretrained(tmp_path)
    wish = {keyword: torch.bfloat16}
    ways = [
        backbones.compose(fusion=fusion, **{keyword: "bfloat16"})[0],
        VLOOMForCausalLM.from_pretrained(tmp_path, **wish),
        VLOOMForCausalLM.from_pretrained(tmp_path, is_resume=True, **wish),
        VLOOMForCausalLM.from_config(model.config, **wish),
    ]
    for way in ways:
        assert {weight.dtype for weight in way.parameters()} == {torch.bfloat16}
        assert way.language_model.model.rotary_emb.inv_freq.dtype == torch.float32
    batch = prompt(processor, "<image>A photo")
    assert_close(
        ways[0](**batch, labels=batch.input_ids).loss, model(**batch, labels=batch.input_ids).loss, rtol=0.03, atol=0
    )


def test_from_config_and_the_constructor_give_random_working_models():
    def config():
        return VLOOMConfig(
            text_config=hf.GPT2Config(n_embd=64, n_layer=2, n_head=2), vision_config=hf.ViTConfig(**TOWER)
        )

    ids = torch.tensor([[5, 6, 7]])
    for model in (VLOOMForCausalLM.from_config(config()), VLOOMForCausalLM(config())):
        block = model.language_model.transformer.h[0]
        assert block.mlp.c_fc.weight.std().item() == pytest.approx(0.02, rel=0.1)
        assert block.mlp.c_proj.weight.std().item() == pytest.approx(0.01, rel=0.1)
        assert model(ids, labels=ids).loss.item() == pytest.approx(10.8, abs=0.5)


def test_override_vision_model_replaces_the_weights(backbones):
    model, _ = backbones.compose()
    expected = {name: weight.clone() for name, weight in model.vision_model.state_dict().items()}
    nn.init.normal_(model.vision_model.layernorm.weight)
    VLOOMForCausalLM.override_vision_model(model, backbones.vision(), "{}", torch.float32)
    assert_close(model.vision_model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(UsageError, match="does not fit"):
        VLOOMForCausalLM.override_vision_model(model, backbones.vision("clip"), {}, None)


class OwnArchitecture(VLOOMPreTrainedModelBase):
    def __init__(self, config, vision_model=None):
        super().__init__(config)
        self.eye = nn.ModuleDict({"vision_model": vision_model})
        self.language_model = hf.AutoModelForCausalLM.from_config(config.text_config)
        self.bridge = nn.Linear(24, 32)
        self.post_init()


class SaysWhereTheEncoderIs(OwnArchitecture):
    @classmethod
    def override_vision_model_wrapper(cls, model, config, vision_model_name, vision_model_params, torch_dtype):
        cls.override_vision_model(model.eye, vision_model_name, vision_model_params, torch_dtype)


@pytest.mark.parametrize("architecture", [OwnArchitecture, SaysWhereTheEncoderIs])
def test_a_users_own_architecture(backbones, architecture, tmp_path):
    model = architecture.from_pretrained_models(backbones.language(), vision_model_name=backbones.vision())
    assert_close(model.eye.vision_model.state_dict(), hf.AutoModel.from_pretrained(backbones.vision()).state_dict())
    bare, ids = hf.AutoModelForCausalLM.from_pretrained(backbones.language()), torch.tensor([[3, 4]])
    assert_close(model.language_model(ids).logits[..., :TOKENS], bare(ids).logits)
    added = model.language_model.get_input_embeddings().weight[TOKENS:]
    assert_close(added, bare.get_input_embeddings().weight.mean(0).expand(2, -1))
    assert 0.05 < model.bridge.weight.std() < 0.3
    model.save_pretrained(tmp_path)
    assert_close(architecture.from_pretrained(tmp_path).state_dict(), model.state_dict())


class KeepsTheEmbeddingAtHand(OwnArchitecture):
    def post_init(self):
        self.embed = self.language_model.get_input_embeddings()
        super().post_init()


def test_a_second_name_for_the_embedding_has_the_added_rows_too(backbones):
    model = KeepsTheEmbeddingAtHand.from_pretrained_models(
        backbones.language(), vision_model_name=backbones.vision(), added_tokens=["<box>"]
    )
    assert isinstance(model.embed, DecoupledEmbedding) and model.embed is model.get_input_embeddings()


class ForkConfig(hf.LlamaConfig):
    model_type = "fork_of_llama"


class Fork(VLOOMPreTrainedModelBase):
    """As in the original m4: a config of its own, and the language model's weights under their own names."""

    config_class = ForkConfig

    def __init__(self, config, vision_model=None):
        super().__init__(config)
        self.vision_model = vision_model
        self.model = hf.LlamaModel(config)
        self.model.embed_tokens = DecoupledEmbedding(config.vocab_size, 2, config.hidden_size, partially_freeze=True)
        self.post_init()


def test_an_architecture_in_the_manner_of_the_original_m4(backbones, tmp_path):
    config = ForkConfig(
        **GATED, vocab_size=TOKENS, vision_model_name=backbones.vision("clip"), vision_model_params="{}"
    )
    model, ids = Fork.from_pretrained_models(backbones.language(), config=config), torch.tensor([[3, 4]])
    assert_close(model.model(ids)[0], hf.AutoModel.from_pretrained(backbones.language())(ids)[0])
    tower = hf.AutoModel.from_pretrained(backbones.vision("clip")).vision_model
    assert_close(model.vision_model.state_dict(), tower.state_dict())
    model.save_pretrained(tmp_path)
    loaded = Fork.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict())
    assert not loaded.model.embed_tokens.weight.requires_grad
    assert Fork.from_pretrained(tmp_path, is_resume=True).state_dict().keys() == model.state_dict().keys()


def test_the_language_model_is_taken_out_of_a_multimodal_one(backbones, tmp_path):
    text = GATED | {"head_dim": 8, "vocab_size": TOKENS}
    source = hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=text, vision_config=TOWER, mm_tokens_per_image=4)
    )
    for part in (source, make_tokenizer()):
        part.save_pretrained(tmp_path)
    model = VLOOMForCausalLM.from_pretrained_models(tmp_path, vision_model_name=backbones.vision())
    ids = torch.tensor([[3, 4, 5]])
    assert_close(model(ids).logits[..., :TOKENS], source.eval()(ids).logits)


def test_seq_len_raises_the_position_limit_unless_it_is_a_learned_table(backbones, caplog):
    assert backbones.compose("gpt2", seq_len=256)[0].config.text_config.max_position_embeddings == 256
    assert backbones.compose(seq_len=256) and "max_position_embeddings" not in caplog.text
    assert backbones.compose(seq_len=257)[0].language_model.config.max_position_embeddings == 257
    assert "from 256 to seq_len, 257" in caplog.text
    for family in ("gpt2", "opt"):
        with pytest.raises(UsageError, match="learned table of 256"):
            backbones.compose(family, seq_len=257)


@pytest.mark.parametrize(
    ("flag", "prefix"),
    [
        ("freeze_vision_layers", "vision_model."),
        ("freeze_text_layers", "language_model.model."),
        ("freeze_lm_head", "language_model.lm_head."),
        ("freeze_connector", ("connector.", "cross_attention.")),
    ],
)
def test_each_part_freezes_by_itself(backbones, flag, prefix):
    flags = dict.fromkeys(("freeze_vision_layers", "freeze_text_layers", "freeze_lm_head", "freeze_connector"), True)
    model, _ = backbones.compose("phi", **flags | {flag: False})
    for name, weight in model.named_parameters():
        assert weight.requires_grad == (name.startswith(prefix) or "additional" in name), name


def test_mistakes_are_named(backbones, tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'fusion'"):
        backbones.compose(fussion="inline")
    with pytest.raises(UsageError, match="Did you mean 'fusion'"):
        VLOOMConfig(fussion="inline")
    with pytest.raises(UsageError, match="'cross_attention' or 'inline'"):
        backbones.compose(fusion="early")
    with pytest.raises(UsageError, match="from_pretrained_models"):
        VLOOMForCausalLM.from_pretrained(backbones.language())

    backbones.compose()[0].save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["connector.resampler.latents"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=r"no weights for connector\.resampler\.latents"):
        VLOOMForCausalLM.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        VLOOMForCausalLM.from_pretrained(tmp_path)
