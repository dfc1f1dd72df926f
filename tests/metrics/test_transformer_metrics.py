"""MetricX, coherence and ALTI+ on small random models, each against its computation written out in float64."""

import json
import math
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import (
    AutoModel,
    AutoTokenizer,
    M2M100ForConditionalGeneration,
    MT5Config,
    MT5ForConditionalGeneration,
    PreTrainedTokenizerFast,
)

from benchmarks.support.comet import unigram_tokenizer
from cplcore.metrics import transformer_metrics
from cplcore.runtime.errors import UserError
from tests.support.commands import write_jsonl
from tests.support.metrics import (
    DEVICES,
    NLLB_LANGUAGES,
    OUTPUTS,
    ROWS,
    SENTENCES,
    make_metric,
    randomised,
    score,
    write_simcse,
)
from tests.support.tiny_comet import TEXTS
from tests.support.tiny_models import LFS_POINTER

# ---- MetricX ----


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
def metricx(tmp_path_factory):
    return write_tiny_metricx(tmp_path_factory.mktemp("metricx"))


def metricx_by_hand(folder, texts):
    w = {
        name.removesuffix(".weight"): value.double() for name, value in load_file(folder / "model.safetensors").items()
    }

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

    def error_score(ids):
        offsets = torch.arange(len(ids)) - torch.arange(len(ids))[:, None]
        buckets = torch.tensor([d if d < 8 else min(15, 8 + int(2 * math.log2(d / 8))) for d in range(len(ids))])
        biases = w["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"]
        bias = biases[buckets[offsets.abs()] + 16 * (offsets > 0)]
        memory = stack(w["shared"][ids], "encoder", bias.permute(2, 0, 1))
        return float(stack(w["shared"][:1], "decoder", 0, memory)[0] @ w["lm_head"][250089])

    rows = AutoTokenizer.from_pretrained(folder)(texts, truncation=True, max_length=1536)["input_ids"]
    return [error_score(ids[:-1]) for ids in rows]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["metricx", "metricx-qe"])
def test_metricx_follows_the_published_recipe(metricx, name, device):
    metric, outputs = make_metric(name, metricx, device), [*OUTPUTS[:-2], "", "le " * 1600]
    texts = [f"source: {s.src} candidate: {output}" for s, output in zip(SENTENCES, outputs, strict=True)]
    if name == "metricx":
        texts = [f"{text} reference: {s.ref}" for s, text in zip(SENTENCES, texts, strict=True)]
    expected = np.array(metricx_by_hand(metricx, texts))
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
def test_metricx_is_clipped(tmp_path, gain, clipped):
    assert score(make_metric("metricx", write_tiny_metricx(tmp_path, gain)), SENTENCES, OUTPUTS) == clipped


def test_metricx_refuses_another_architecture(tiny):
    with pytest.raises(UserError, match="needs an mT5 model"):
        make_metric("metricx", tiny())


def test_cpl_eval_reports_metricx_on_its_scale_of_0_to_25(cpl, metricx, tmp_path):
    (tmp_path / "system.txt").write_text("\n".join(OUTPUTS) + "\n")
    options = {
        "hyp": tmp_path / "system.txt",
        "data": write_jsonl(tmp_path / "test.jsonl", ROWS),
        "out": tmp_path / "out",
    }
    cpl("eval", **options, metrics="metricx", metric_models=f"metricx={metricx}")
    reported = json.loads((tmp_path / "out/scores.json").read_text())["systems"]["system.txt"]["metricx"]["score"]
    assert reported == pytest.approx(score(make_metric("metricx", metricx), SENTENCES, OUTPUTS), abs=1e-4)


@pytest.fixture
def with_spiece_alone(metricx, tmp_path):
    model = shutil.copytree(metricx, tmp_path / "model", ignore=shutil.ignore_patterns("*token*"))
    with (model / "spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sizes = {"vocab_size": 300, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=file, **ids, **sizes)
    return model


def test_a_sentencepiece_model_alone_is_a_tokenizer(with_spiece_alone):
    metric, seen = make_metric("metricx-qe", with_spiece_alone), []
    metric.model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    metric.statistics(SENTENCES[:1], OUTPUTS[:1])
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(with_spiece_alone / "spiece.model"))
    assert seen == [oracle.encode(f"source: {SENTENCES[0].src} candidate: {OUTPUTS[0]}")]
    (with_spiece_alone / "spiece.model").write_bytes(oracle.serialized_model_proto()[:1000])
    with pytest.raises(UserError, match=r"spiece\.model is cut off"):
        make_metric("metricx-qe", with_spiece_alone)


@pytest.mark.parametrize("name", ["spiece.model", "tokenizer.json", "model.safetensors"])
def test_a_git_lfs_pointer_is_named_at_once(with_spiece_alone, name):
    (with_spiece_alone / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
        make_metric("metricx", with_spiece_alone)


def test_the_signature_covers_the_config_the_tokenizer_and_each_weight(metricx, tmp_path):
    model = shutil.copytree(metricx, tmp_path / "model")
    (model / "spiece.model").write_text(LFS_POINTER)  # it is not read, so it does no harm
    signatures = [make_metric("metricx", model).signature]
    for name, change in {"config.json": {"layer_norm_epsilon": 0.1}, "tokenizer.json": {"normalizer": None}}.items():
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | change))
        signatures.append(make_metric("metricx", model).signature)
    weights = {key: value.clone() for key, value in load_file(model / "model.safetensors").items()}
    weights["lm_head.weight"][250089] *= 2
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    assert len({*signatures, make_metric("metricx", model).signature}) == 4


# ---- Coherence ----


def coherence_by_hand(folder, pool):
    model, tokenizer = AutoModel.from_pretrained(folder).double(), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        vectors = [pool(model(**tokenizer(text, return_tensors="pt"))).numpy() for text in OUTPUTS]
    units = [vector / np.linalg.norm(vector) for vector in vectors]
    return 100 * np.mean([units[n - 1] @ units[n] for n in (1, 2, 3, 5)])  # 4 opens the second document


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "pool"),
    [("sup-simcse", lambda out: out.pooler_output[0]), ("unsup-simcse", lambda out: out.last_hidden_state[0, 0])],
)
def test_simcse_is_pooled_as_its_authors_do(simcse, tmp_path, name, pool, device):
    folder = shutil.copytree(simcse, tmp_path / name)
    metric = make_metric("coherence", folder, device)
    assert metric.signature and "model" not in vars(metric)
    assert score(metric, SENTENCES, OUTPUTS) == pytest.approx(coherence_by_hand(folder, pool), abs=1e-4)
    metric.release()
    assert "model" not in vars(metric)


@pytest.mark.slow
def test_a_real_sentence_encoder_uses_its_configured_pooling():
    metric = make_metric("coherence", "sentence-transformers/all-MiniLM-L6-v2")
    ours = score(metric, SENTENCES, OUTPUTS)
    assert ours == pytest.approx(
        coherence_by_hand(metric.folder, lambda out: out.last_hidden_state[0].mean(0)), abs=1e-3
    )


def test_coherence_counts_empty_and_over_long_outputs(simcse):
    metric = make_metric("coherence", simcse)
    rows = metric.statistics(SENTENCES, ["", "", " le" * 511, " le" * 510, "a", "a"])
    assert metric.counts(rows.sum(0)) == {"pairs with an empty side": 2, "over-long": 1}
    assert [metric.aggregate(row) for row in rows] == pytest.approx([np.nan, 0, 0, 100, np.nan, 100], nan_ok=True)


def test_coherence_needs_documents(cpl, simcse, tmp_path):
    (text := tmp_path / "text.fr").write_text("Un.\nDeux.\n")
    options = {"metrics": "coherence", "metric_models": f"coherence={simcse}"}
    assert "give --docs" in cpl.fails("eval", hyp=text, ref=text, **options, out=tmp_path / "out")


def test_a_checkpoint_without_the_pooling_layer_is_refused(tmp_path):
    with pytest.raises(UserError, match="lacks the weight pooler"):
        score(make_metric("coherence", write_simcse(tmp_path, add_pooling_layer=False)), SENTENCES, OUTPUTS)


# ---- ALTI+, against the full rollout of Ferrando et al. ----


def attention_block(attention, norm, x, memory=None, causal=False):
    """Return the block's output, and each input's share of it. In cross-attention the residual comes last."""
    keys = norm(x) if memory is None else memory
    q, k, v = attention.q_proj(norm(x)), attention.k_proj(keys), attention.v_proj(keys)
    outputs, shares = [], []
    for i in range(len(x)):
        vectors = torch.zeros(len(keys) + (memory is not None), 16, dtype=torch.float64)
        seen = i + 1 if causal else len(keys)
        for head in (slice(0, 8), slice(8, 16)):
            weights = (k[:seen, head] @ q[i, head] / 8**0.5).softmax(0)
            vectors[:seen] += weights[:, None] * (v[:seen, head] @ attention.out_proj.weight[:, head].T)
        vectors[i if memory is None else -1] += x[i]
        outputs.append(y := vectors.sum(0) + attention.out_proj.bias)
        nearness = (y.norm(p=1) - (y - vectors).norm(p=1, dim=1)).clamp(min=0)
        shares.append(nearness / nearness.sum())
    return torch.stack(outputs), torch.stack(shares)


@torch.no_grad()
def alti_by_hand(model, tokenizer, src, output):
    source = torch.tensor([tokenizer.convert_tokens_to_ids(["eng_Latn", *tokenizer.tokenize(src), "</s>"])])
    target = torch.tensor([tokenizer.convert_tokens_to_ids(["</s>", "fra_Latn", *tokenizer.tokenize(output)])])
    real = model(input_ids=source, decoder_input_ids=target, output_hidden_states=True)
    everything = torch.eye(source.numel() + target.numel(), dtype=torch.float64)

    x, from_encoder = real.encoder_hidden_states[0][0], everything[: source.numel()]
    for layer in model.encoder.layers:
        x, shares = attention_block(layer.self_attn, layer.self_attn_layer_norm, x)
        x, from_encoder = x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu()), shares @ from_encoder
    memory, x, total = model.encoder.layer_norm(x), real.decoder_hidden_states[0][0], everything[source.numel() :]
    for layer in model.decoder.layers:
        x, within = attention_block(layer.self_attn, layer.self_attn_layer_norm, x, causal=True)
        x, cross = attention_block(layer.encoder_attn, layer.encoder_attn_layer_norm, x, memory)
        x = x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu())
        total = cross[:, :-1] @ from_encoder + cross[:, -1:] * (within @ total)
    torch.testing.assert_close(model.decoder.layer_norm(x), real.last_hidden_state[0])  # the vectors do add up
    return 100 * total[:, : source.numel()].sum(1).mean().item()


@pytest.mark.parametrize("device", DEVICES)
def test_alti_is_the_mean_source_contribution(nllb, monkeypatch, device):
    metric, outputs = make_metric("alti", nllb, device, src_lang="en", tgt_lang="French"), [*OUTPUTS[:2], ""]
    model = M2M100ForConditionalGeneration.from_pretrained(nllb).double().model
    tokenizer = AutoTokenizer.from_pretrained(nllb)
    expected = [alti_by_hand(model, tokenizer, s.src, output) for s, output in zip(SENTENCES, outputs, strict=False)]
    assert 1 < min(expected) < max(expected) - 1 < 98
    for chunk in (2**24, 500):
        monkeypatch.setattr(transformer_metrics, "_CHUNK_ELEMENTS", chunk)
        scores = [metric.aggregate(row) for row in metric.statistics(SENTENCES[:3], outputs)]
        assert scores == pytest.approx(expected, abs=1e-3)


def test_alti_counts_over_long_texts(nllb):
    metric = make_metric("alti", nllb, src_lang="en", tgt_lang="fr")
    assert metric.counts(metric.statistics(SENTENCES[:2], [" le" * 62, " le" * 63]).sum(0))["over-long"] == 1


def test_languages_get_nllbs_tokens(nllb):
    expected = {"ar": "arb_Arab", "ary_Arab": "ary_Arab", "zh": "zho_Hans", "zh-TW": "zho_Hant", "ko": "kor_Hang"}
    expected |= {"sw": "swh_Latn", "no": "nob_Latn", "Bhojpuri": "bho_Deva", "lv": "lvs_Latn", "de": None}
    assert {
        spelling: transformer_metrics.nllb_language_token(spelling, NLLB_LANGUAGES) for spelling in expected
    } == expected
    with pytest.raises(UserError, match=r"--tgt-lang: .* lacks 'de'"):
        make_metric("alti", nllb, src_lang="en", tgt_lang="de")
    with pytest.raises(UserError, match="needs --src-lang"):
        make_metric("alti", nllb, tgt_lang="fr")
