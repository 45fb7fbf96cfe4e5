"""The start-up probes: their verdicts in bf16 are those in fp32, and they cost little."""

from copy import deepcopy

import pytest
import torch
import transformers as hf

from m4.config.file import load_run
from m4.families.stock.family import Stock
from m4.models.language.exact import in_fp32
from m4.models.language.traits import measure_traits
from m4.models.loading.sources import Source
from tests import pretend_gpu
from tests.distributed.test_engines import SHARDED
from tests.forks import command, launch
from tests.runs import write_config, write_pairs
from tests.stock_models import STOCK, save_stock
from tests.tiny import GATED, make_language_model


def stock_family(folder, dtype):
    run = {
        "model": {"pretrained": str(folder)},
        "data": {"train": ["unread"]},
        "train": {"output_dir": "a", "steps": 1},
    }
    return Stock(load_run(run, []), Source(str(folder)), dtype, None)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt2", "mamba"])
def test_a_bf16_model_is_probed_as_its_fp32_copy_and_stays_as_it_is(family):
    model, ids = make_language_model(family).bfloat16(), torch.arange(5, 14)[None]
    wide = deepcopy(model).float()
    with torch.no_grad():
        with in_fp32(model):
            probed = model(input_ids=ids).logits
        torch.testing.assert_close(probed, wide(input_ids=ids).logits, atol=1e-5, rtol=0)
        assert model(input_ids=ids).logits.sub(probed).abs().max() > 1e-4
    assert measure_traits(model) == measure_traits(wide)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_leak_that_bf16_would_round_away_is_found():
    torch.manual_seed(0)
    config = hf.Lfm2Config(**GATED | {"num_hidden_layers": 2}, vocab_size=99, layer_types=["conv", "full_attention"])
    model = hf.Lfm2ForCausalLM(config).bfloat16()
    assert not measure_traits(model).isolates_documents


@pytest.mark.parametrize("family", STOCK)
def test_a_stock_model_packs_in_bf16_only_if_it_does_in_fp32(family, tmp_path):
    save_stock(family, tmp_path)
    built = stock_family(tmp_path, torch.bfloat16)
    assert built.collator(built.run.data.train).joins_rows == (family != "lfm2_vl")


def test_a_stock_model_is_probed_on_two_images_without_tiles_and_few_tokens(tmp_path):
    _, processor = save_stock("internvl", tmp_path)
    processor.image_processor.min_patches = processor.image_processor.max_patches = 12
    processor.save_pretrained(tmp_path)
    tiles, tokens = [], []

    def note(module, inputs):
        if type(module) is torch.nn.Conv2d:
            tiles.append(len(inputs[0]))
        if type(module) is torch.nn.Embedding:
            tokens.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        stock_family(tmp_path, torch.float32)
    assert tiles == [1, 1] and sum(tokens) < 150


def probe_on_a_pretend_gpu(folder):
    pretend_gpu.install()
    torch.cuda.is_initialized = lambda: True
    places = set()

    def note(module, inputs, output):
        if type(module) is torch.nn.Linear:
            places.add((output.device.type, output.dtype, module.weight.device.type))

    with torch.nn.modules.module.register_module_forward_hook(note):
        for family in ("qwen3_vl", "gemma3", "lfm2_vl"):
            built = stock_family(folder / family, torch.bfloat16)
            assert built.collator(built.run.data.train).joins_rows == (family != "lfm2_vl")
        assert measure_traits(make_language_model("llama").bfloat16()).attends_by_document
    assert places == {("cuda", torch.float32, "cpu")}, places


@pytest.mark.slow
def test_probes_compute_on_the_gpu_while_the_weights_stay_on_the_host(tmp_path):
    for family in ("qwen3_vl", "gemma3", "lfm2_vl"):
        save_stock(family, tmp_path / family)
    code, output = launch(probe_on_a_pretend_gpu, tmp_path, log=tmp_path / "log", timeout=200)
    assert code == 0 and "takes only bf16" not in output, output


@pytest.mark.slow
def test_the_cache_is_found_sound_on_bf16_shards_that_an_engine_holds(backbones, tmp_path):
    config = write_config(tmp_path / "run.yaml", backbones, pairs := write_pairs(tmp_path / "pairs", 4))
    words = "train.steps=1", "train.precision=bf16", f"data.validation=[{pairs}]", "train.validation_samples=1"
    code, output = launch(command, "train", config, *words, *SHARDED, ranks=2, log=tmp_path / "log", timeout=200)
    assert code == 0 and "without a cache" not in output, output
    assert (tmp_path / "run/samples.jsonl").read_text()
