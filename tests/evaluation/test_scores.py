import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider

from m4.evaluation import scores, vqa

SENTENCE = st.lists(st.sampled_from(["a", "red", "dog", "runs", "fast"]), min_size=1, max_size=14).map(" ".join)


@given(st.lists(st.tuples(SENTENCE | st.just(""), st.lists(SENTENCE, min_size=2, max_size=2)), min_size=1, max_size=8))
def test_cider_and_bleu_equal_the_reference_implementations(rows):
    said, right = zip(*rows, strict=True)
    expected = Cider().compute_score(dict(enumerate(right)), {index: [text] for index, text in enumerate(said)})[0]
    assert scores.cider_d(said, right).value == pytest.approx(expected, abs=1e-6)
    corpus = sacrebleu.corpus_bleu(said, list(zip(*right, strict=True)), smooth_method="none", tokenize="none")
    assert scores.bleu(said, right).value == pytest.approx(corpus.score / 100, abs=1e-9)


@pytest.mark.parametrize(
    ("answer", "normal"),
    [
        ("The Two dogs.", "2 dogs"),
        ("1,000", "1000"),
        ("3.5", "3.5"),
        ("dont", "don't"),
        ("t-shirt", "t shirt"),
        ("none", "0"),
    ],
)
def test_vqa_normalisation(answer, normal):
    assert vqa.normalize(answer) == normal


def test_vqa_accuracy_and_anls():
    assert [vqa.vqa_accuracy(["Yes"], [["yes"] * n + ["no"] * (10 - n)]).value for n in range(5)] == pytest.approx(
        [0, 0.3, 0.6, 0.9, 1]
    )
    assert [scores.anls([said], [["x", "Abcd"]]).value for said in ("abcd", "abce", "abxy")] == [1, 0.75, 0]


def test_the_interval_is_near_the_normal_one():
    low, high = scores.Metric.mean_of([1] * 300 + [0] * 100).interval(seed=0)
    assert (low, high) == pytest.approx(0.75 + np.array([-1.96, 1.96]) * np.sqrt(0.75 * 0.25 / 400), abs=0.006)
