import pytest
import torch
from tokenizers import Tokenizer, models
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from m4 import VLOOMForCausalLM, VLOOMProcessor, smart_tokenizer_and_embedding_resize
from m4.errors import UsageError
from tests.tiny import TOKENS, make_language_model, prompt


def words(count, added=0):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({f"w{i}": i for i in range(count)}))
    )
    tokenizer.add_tokens([f"<new{i}>" for i in range(added)])
    return tokenizer


def tables(model):
    head = model.get_output_embeddings()
    return [table.detach().clone() for table in (model.get_input_embeddings().weight, head.weight, head.bias)]


@pytest.mark.parametrize(("rows", "added", "trained"), [(100, 3, None), (128, 2, 100)])
def test_new_tokens_start_at_the_mean_of_the_trained_rows(rows, added, trained, tmp_path):
    model = make_language_model("phi", vocab_size=rows)
    old = tables(model)
    smart_tokenizer_and_embedding_resize(words(100, added), model, 32, num_pretrained_tokens=trained)
    model.save_pretrained(tmp_path)
    for before, after in zip(old, tables(AutoModelForCausalLM.from_pretrained(tmp_path)), strict=True):
        assert len(after) == 128
        assert torch.equal(after[:100], before[:100])
        assert_close(after[100 : 100 + added], before[:100].mean(0).expand_as(after[:added]))
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_tie_is_kept_and_nothing_shrinks():
    model = make_language_model("llama", vocab_size=128)
    before = model.get_input_embeddings().weight.clone()
    smart_tokenizer_and_embedding_resize(words(100), model)
    assert torch.equal(model.get_input_embeddings().weight, before)
    smart_tokenizer_and_embedding_resize(words(130), model)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert model.config.vocab_size == 130


def test_a_plain_model_generates_padding_rows_only_once_they_are_tokens():
    model = make_language_model("phi", vocab_size=100)

    def favourite():
        model.lm_head.bias.data[104] = 1e3
        return model.generate(torch.tensor([[5]]), max_new_tokens=1)[0, -1]

    smart_tokenizer_and_embedding_resize(words(100, 3), model, 32)
    assert favourite() < 103
    smart_tokenizer_and_embedding_resize(words(100, 5), model, 32)
    assert favourite() == 104


def test_composing_on_a_table_with_spare_rows(backbones, tmp_path):
    source = make_language_model("phi", vocab_size=128)
    for part in (source, words(100)):
        part.save_pretrained(tmp_path)
    model = VLOOMForCausalLM.from_pretrained_models(tmp_path, vision_model_name=backbones.vision())
    assert (model.config.num_pretrained_tokens, model.config.num_tokens) == (100, 102)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    added = embedding.additional_embedding.weight, head.additional_fc.weight, head.additional_fc.bias
    for before, rows in zip(tables(source), added, strict=True):
        assert_close(rows[:2], before[:100].mean(0).expand_as(rows[:2]))
        assert rows.requires_grad

    head.additional_fc.bias.data[2:] = 1e3
    assert model(torch.tensor([[5]])).logits.shape[-1] == 128
    assert model.generate(torch.tensor([[5]] * 9), max_new_tokens=20, do_sample=True).max() < 102


@pytest.mark.parametrize(
    "settings", [{"resize_token_embeddings_to_32x": True}, {"resize_token_embeddings_multiple": 32}]
)
def test_padding_the_vocabulary_changes_no_loss_and_keeps_scores_right(backbones, settings):
    padded, processor = backbones.compose(**settings)
    batch = prompt(processor, "<image>A photo")
    assert padded(**batch).logits.shape[-1] == 320
    assert_close(
        padded(**batch, labels=batch.input_ids).loss, backbones.compose()[0](**batch, labels=batch.input_ids).loss
    )
    options = {"return_dict_in_generate": True, "output_scores": True, "length_penalty": 0.0}
    output = padded.generate(**batch, max_new_tokens=3, num_beams=2, **options)
    scores = padded.compute_transition_scores(output.sequences, output.scores, output.beam_indices)
    assert_close(scores.sum(1), output.sequences_scores)


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_growing_a_composed_model(backbones, family, tmp_path):
    model, processor = backbones.compose(family)
    torch.nn.init.normal_(model.get_input_embeddings().additional_embedding.weight)
    old = model.get_input_embeddings()(torch.arange(TOKENS + 2))
    processor.tokenizer.add_tokens(["<a>", "<b>"])
    smart_tokenizer_and_embedding_resize(processor.tokenizer, model, 8)
    model.save_pretrained(tmp_path)
    loaded = VLOOMForCausalLM.from_pretrained(tmp_path)
    new = loaded.get_input_embeddings()(torch.arange(TOKENS + 4))
    assert torch.equal(new[:-2], old)
    assert_close(new[-2:], old.mean(0).expand(2, -1))
    assert not loaded.get_input_embeddings().weight.requires_grad
    batch = prompt(VLOOMProcessor.for_model(loaded), "<image><b>")
    assert batch.input_ids[0, -1] == TOKENS + 3
    assert_close(loaded(**batch).logits, model(**batch).logits)


def test_a_token_that_the_tokenizer_has_is_reused(backbones, tmp_path):
    tokenizer = words(98)
    tokenizer.add_tokens(["<image>", "<mine>"])
    for part in (make_language_model("llama", vocab_size=100), tokenizer):
        part.save_pretrained(tmp_path)
    config = VLOOMForCausalLM.from_pretrained_models(
        tmp_path, vision_model_name=backbones.vision(), added_tokens=["<mine>"]
    ).config
    assert (config.image_token_id, config.additional_vocab_size) == (98, 1)


def test_a_multiple_must_be_a_positive_integer():
    with pytest.raises(UsageError, match="positive integer"):
        smart_tokenizer_and_embedding_resize(words(100), make_language_model("llama"), 0)
