"""MetricX against an mT5 written out in float64, on a small random checkpoint."""

import json
import math
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoTokenizer, MT5Config, MT5ForConditionalGeneration, PreTrainedTokenizerFast

from benchmarks.comet_checkpoint import unigram_tokenizer
from cplcore.runtime.errors import UserError
from tests.model.lfs import LFS_POINTER
from tests.support.commands import write_jsonl
from tests.support.metrics import DEVICES, OUTPUTS, ROWS, SENTENCES, metric_of, randomised, score
from tests.support.tiny_comet import TEXTS


def write_tiny_metricx(folder, gain=1.0):
    core = unigram_tokenizer(TEXTS, ["<pad>", "</s>", "<unk>"])
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = MT5Config(
        vocab_size=250112, d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2, tie_word_embeddings=False
    )
    model = randomised(MT5ForConditionalGeneration(config), 0.5)
    # A head that points along a typical state, so that scores lie inside the range and not on its ends.
    state = model(torch.arange(3, 60)[None], decoder_input_ids=torch.tensor([[0]]), output_hidden_states=True)
    state = state.decoder_hidden_states[-1][0, 0].detach()
    model.lm_head.weight.data[250089] = gain * 12 * state / state.square().sum()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_metricx(tmp_path_factory.mktemp("metricx"))


def by_hand(folder, text):
    w = {
        name.removesuffix(".weight"): value.double() for name, value in load_file(folder / "model.safetensors").items()
    }
    ids = AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=1536)["input_ids"][:-1]

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * w[name]

    def attend(x, memory, name, bias=0):
        q, k, v = (
            (y @ w[f"{name}.{part}"].T).view(-1, 2, 4) for part, y in zip("qkv", (x, memory, memory), strict=True)
        )
        weights = (torch.einsum("qhd,khd->hqk", q, k) + bias).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1) @ w[f"{name}.o"].T

    def stack(x, side, bias, memory=None):
        for block in range(2):
            at = f"{side}.block.{block}.layer"
            y = norm(x, f"{at}.0.layer_norm")
            x = x + attend(y, y, f"{at}.0.SelfAttention", bias)
            if memory is not None:
                x = x + attend(norm(x, f"{at}.1.layer_norm"), memory, f"{at}.1.EncDecAttention")
            at += ".1" if memory is None else ".2"
            gate, up = (norm(x, f"{at}.layer_norm") @ w[f"{at}.DenseReluDense.wi_{n}"].T for n in (0, 1))
            x = x + (torch.nn.functional.gelu(gate, approximate="tanh") * up) @ w[f"{at}.DenseReluDense.wo"].T
        return norm(x, f"{side}.final_layer_norm")

    offsets = torch.arange(len(ids)) - torch.arange(len(ids))[:, None]
    near = torch.tensor([d if d < 8 else min(15, 8 + int(2 * math.log2(d / 8))) for d in range(len(ids))])
    bias = w["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"][near[offsets.abs()] + 16 * (offsets > 0)]
    memory = stack(w["shared"][ids], "encoder", bias.permute(2, 0, 1))
    return float(stack(w["shared"][:1], "decoder", 0, memory)[0] @ w["lm_head"][250089])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["metricx", "metricx-qe"])
def test_scores_follow_the_published_recipe(folder, name, device):
    metric, outputs = metric_of(name, folder, device), [*OUTPUTS[:-2], "", "le " * 1600]
    texts = [f"source: {s.src} candidate: {output}" for s, output in zip(SENTENCES, outputs, strict=True)]
    if name == "metricx":
        texts = [f"{text} reference: {s.ref}" for s, text in zip(SENTENCES, texts, strict=True)]
    expected = np.array([by_hand(folder, text) for text in texts])
    assert 0 < expected.min() < expected.max() - 0.1 < 25
    lengths = []
    metric.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    rows = metric.statistics(SENTENCES, outputs)
    scores = [metric.aggregate(row) for row in rows]
    assert scores[:-1] == pytest.approx(expected[:-1].tolist(), abs=1e-4)
    # Float32 sums over 1,535 tokens are coarser.
    assert max(lengths) == 1535 and scores[-1] == pytest.approx(expected[-1], abs=1e-3)
    assert metric.counts(rows.sum(0)) == {"over-long": 1}
    assert not metric.higher_is_better and metric.needs_reference == (name == "metricx")
    assert metric.score_candidates(SENTENCES[:1], outputs[:1]) == {
        metric.name: [pytest.approx(1 - expected[0] / 25, abs=1e-5)]
    }


@pytest.mark.parametrize(("gain", "clipped"), [(-1, 0), (100, 25)])
def test_scores_are_clipped(tmp_path, gain, clipped):
    assert score(metric_of("metricx", write_tiny_metricx(tmp_path, gain)), SENTENCES, OUTPUTS) == clipped


def test_another_architecture_is_refused(tiny):
    with pytest.raises(UserError, match="needs an mT5 model"):
        metric_of("metricx", tiny())


def test_cpl_eval_reports_it_on_its_own_scale(cpl, folder, tmp_path):
    (tmp_path / "system.txt").write_text("\n".join(OUTPUTS) + "\n")
    options = {
        "hyp": tmp_path / "system.txt",
        "data": write_jsonl(tmp_path / "test.jsonl", ROWS),
        "out": tmp_path / "out",
    }
    cpl("eval", **options, metrics="metricx", metric_models=f"metricx={folder}")
    reported = json.loads((tmp_path / "out/scores.json").read_text())["systems"]["system.txt"]["metricx"]["score"]
    assert reported == pytest.approx(score(metric_of("metricx", folder), SENTENCES, OUTPUTS), abs=1e-4)


@pytest.fixture
def with_spiece_alone(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*token*"))
    with (model / "spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sizes = {"vocab_size": 300, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=file, **ids, **sizes)
    return model


def test_a_sentencepiece_model_alone_is_a_tokenizer(with_spiece_alone):
    metric, seen = metric_of("metricx-qe", with_spiece_alone), []
    metric.model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    metric.statistics(SENTENCES[:1], OUTPUTS[:1])
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(with_spiece_alone / "spiece.model"))
    assert seen == [oracle.encode(f"source: {SENTENCES[0].src} candidate: {OUTPUTS[0]}")]
    (with_spiece_alone / "spiece.model").write_bytes(oracle.serialized_model_proto()[:1000])
    with pytest.raises(UserError, match=r"spiece\.model is cut off"):
        metric_of("metricx-qe", with_spiece_alone)


@pytest.mark.parametrize("name", ["spiece.model", "tokenizer.json", "model.safetensors"])
def test_a_git_lfs_pointer_is_named_at_once(with_spiece_alone, name):
    (with_spiece_alone / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
        metric_of("metricx", with_spiece_alone)


def test_the_signature_covers_the_config_the_tokenizer_and_each_weight(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "spiece.model").write_text(LFS_POINTER)  # it is not read, so it does no harm
    signatures = [metric_of("metricx", model).signature]
    for name, change in {"config.json": {"layer_norm_epsilon": 0.1}, "tokenizer.json": {"normalizer": None}}.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | change))
        signatures.append(metric_of("metricx", model).signature)
    weights = {key: value.clone() for key, value in load_file(model / "model.safetensors").items()}
    weights["lm_head.weight"][250089] *= 2
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    assert len({*signatures, metric_of("metricx", model).signature}) == 4
