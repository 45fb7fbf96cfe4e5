"""LLaVA-1.5's recipes on files like Vicuna's: pickled shards in fp16, a sentencepiece model and no chat template."""

import io
import json

import sentencepiece
import torch
import transformers as hf
import yaml
from safetensors.torch import load_file

import m4
from tests.models.test_llava import SQUARE, TOWERS, saved
from tests.runs import ROOT, vloom
from tests.stock_models import save_stock
from tests.tiny import TOKENS, make_image, make_language_model

SAMPLING = {"temperature": 0.9, "top_p": 0.6}
IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
RECORDS = [
    {
        "image": make_image(n),
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "a red circle"}],
    }
    for n in range(2)
]
SMALL = {"global_batch_size": 2, "micro_batch_size": 2, "warmup_steps": 0, "zero_stage": 0, "precision": "fp32"}


def save_vicuna(folder):
    torch.manual_seed(0)
    model = make_language_model("llama", tie_word_embeddings=False, max_position_embeddings=4096, **IDS).half()
    model.config.save_pretrained(folder)
    weights = model.state_dict() | {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(4) for n in range(3)}
    file_of = {key: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, key in enumerate(weights)}
    for file in set(file_of.values()):
        torch.save({key: value for key, value in weights.items() if file_of[key] == file}, folder / file)
    text, pieces = "A photo of a red circle and the large blue triangle. USER: ASSISTANT:", io.BytesIO()
    options = {"vocab_size": TOKENS, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text] * 9), model_writer=pieces, **options)
    (folder / "tokenizer.model").write_bytes(pieces.getvalue())
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    for name, values in {
        "pytorch_model.bin.index": {"metadata": {}, "weight_map": file_of},
        "generation_config": IDS | SAMPLING | {"_from_model_config": True, "max_length": 4096},
        "special_tokens_map": special,
        "tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return model


def assert_greedy_with_vicunas_settings(folder):
    found = json.loads((folder / "generation_config.json").read_text())
    assert found.items() >= SAMPLING.items() and not found.get("do_sample")


def stage(number, folder, **model):
    config = yaml.safe_load((ROOT / f"configs/llava-1.5-stage{number}.yaml").read_text())
    config["model"] |= model
    config["data"]["train"] = RECORDS
    config["train"] |= SMALL | {"output_dir": folder / f"stage{number}"}
    return m4.train(config)


def test_both_stages_train_and_their_model_is_saved_and_exported(tmp_path, capsys):
    vicuna = save_vicuna(tmp_path / "vicuna")
    eye = saved(tmp_path / "eye", TOWERS["clip"](), hf.CLIPImageProcessor(**SQUARE))
    first = stage(1, tmp_path, language_model_name=str(tmp_path / "vicuna"), vision_model_name=eye)
    assert "not used" not in capsys.readouterr().err
    ours = m4.load(first.final)[0].language_model.state_dict()
    assert all(torch.equal(ours[name][: len(value)], value.float()) for name, value in vicuna.state_dict().items())
    second = stage(2, tmp_path, pretrained=str(first.final))
    assert [run.metrics[-1]["documents"] for run in (first, second)] == [2, 2]

    for name, source in {"from-final": second.final, "from-run": second.folder}.items():
        m4.load(source)[0].save_pretrained(tmp_path / name)
    assert vloom("export", second.final, tmp_path / "llava", "--format", "llava") == 0
    for folder in (first.final, second.final, *(tmp_path / name for name in ("from-final", "from-run", "llava"))):
        assert_greedy_with_vicunas_settings(folder)

    save_stock("llava", tmp_path / "published")
    published, exported = (load_file(tmp_path / name / "model.safetensors").keys() for name in ("published", "llava"))
    assert {key for key in exported if ".layers.2." not in key} == published


def test_a_stock_model_with_such_a_generation_config_trains_and_is_saved(tmp_path):
    save_stock("internvl", tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(json.dumps(SAMPLING | {"length_penalty": 2.0}))
    settings = SMALL | {"output_dir": tmp_path / "run", "steps": 1}
    result = m4.train({"model": {"pretrained": str(tmp_path / "model")}, "data": {"train": RECORDS}, "train": settings})
    m4.load(result.final)[0].save_pretrained(tmp_path / "again")
    assert_greedy_with_vicunas_settings(result.final)
    assert_greedy_with_vicunas_settings(tmp_path / "again")
