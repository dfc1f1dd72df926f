"""ALTI+ against the full rollout of Ferrando et al., in float64 loops, on a small random NLLB."""

import pytest
import torch
from transformers import AutoTokenizer, M2M100Config, M2M100ForConditionalGeneration, PreTrainedTokenizerFast

from benchmarks.comet_checkpoint import unigram_tokenizer
from cplcore.metrics import alti
from cplcore.runtime.errors import UserError
from tests.support.metrics import DEVICES, OUTPUTS, SENTENCES, metric_of, randomised
from tests.support.tiny_comet import TEXTS

LANGUAGES = [
    *("eng_Latn", "fra_Latn", "arb_Arab", "arb_Latn", "ary_Arab", "zho_Hans", "zho_Hant", "yue_Hant"),
    *("kor_Hang", "swh_Latn", "nob_Latn", "nno_Latn", "bho_Deva", "lvs_Latn", "ltg_Latn"),
]


def write_tiny_nllb(folder, languages=LANGUAGES):
    core = unigram_tokenizer(TEXTS)
    core.add_special_tokens(languages)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    shape = {"layers": 3, "attention_heads": 2, "ffn_dim": 24}
    shape = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in shape.items()}
    config = M2M100Config(core.get_vocab_size(), max_position_embeddings=64, d_model=16, **shape)
    randomised(M2M100ForConditionalGeneration(config)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_nllb(tmp_path_factory.mktemp("nllb"))


def block(attention, norm, x, memory=None, causal=False):
    """An attention block's output, and each input's share of it; in cross-attention the residual is the last."""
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
def by_hand(folder, src, output):
    model, tokenizer = (
        M2M100ForConditionalGeneration.from_pretrained(folder).double().model,
        AutoTokenizer.from_pretrained(folder),
    )
    source = torch.tensor([tokenizer.convert_tokens_to_ids(["eng_Latn", *tokenizer.tokenize(src), "</s>"])])
    target = torch.tensor([tokenizer.convert_tokens_to_ids(["</s>", "fra_Latn", *tokenizer.tokenize(output)])])
    real = model(input_ids=source, decoder_input_ids=target, output_hidden_states=True)
    everything = torch.eye(source.numel() + target.numel(), dtype=torch.float64)

    x, from_encoder = real.encoder_hidden_states[0][0], everything[: source.numel()]
    for layer in model.encoder.layers:
        x, shares = block(layer.self_attn, layer.self_attn_layer_norm, x)
        x, from_encoder = x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu()), shares @ from_encoder
    memory, x, total = model.encoder.layer_norm(x), real.decoder_hidden_states[0][0], everything[source.numel() :]
    for layer in model.decoder.layers:
        x, own = block(layer.self_attn, layer.self_attn_layer_norm, x, causal=True)
        x, cross = block(layer.encoder_attn, layer.encoder_attn_layer_norm, x, memory)
        x, total = (
            x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu()),
            cross[:, :-1] @ from_encoder + cross[:, -1:] * (own @ total),
        )
    torch.testing.assert_close(model.decoder.layer_norm(x), real.last_hidden_state[0])  # the vectors do add up
    return 100 * total[:, : source.numel()].sum(1).mean().item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk", [2**24, 500])
def test_the_score_is_the_mean_source_contribution(folder, monkeypatch, chunk, device):
    monkeypatch.setattr(alti, "_CHUNK_ELEMENTS", chunk)
    metric, outputs = metric_of("alti", folder, device, src_lang="en", tgt_lang="French"), [*OUTPUTS[:2], ""]
    expected = [by_hand(folder, sentence.src, output) for sentence, output in zip(SENTENCES, outputs, strict=False)]
    assert 1 < min(expected) < max(expected) - 1 < 98
    assert [metric.aggregate(row) for row in metric.statistics(SENTENCES[:3], outputs)] == pytest.approx(
        expected, abs=1e-3
    )


def test_over_long_texts_are_counted(folder):
    metric = metric_of("alti", folder, src_lang="en", tgt_lang="fr")
    assert metric.counts(metric.statistics(SENTENCES[:2], [" le" * 62, " le" * 63]).sum(0))["over-long"] == 1


def test_languages_get_nllbs_tokens(folder):
    wanted = {"ar": "arb_Arab", "ary_Arab": "ary_Arab", "zh": "zho_Hans", "zh-TW": "zho_Hant", "ko": "kor_Hang"}
    wanted |= {"sw": "swh_Latn", "no": "nob_Latn", "Bhojpuri": "bho_Deva", "lv": "lvs_Latn", "de": None}
    assert {spelling: alti.language_token(spelling, LANGUAGES) for spelling in wanted} == wanted
    with pytest.raises(UserError, match=r"--tgt-lang: .* lacks 'de'"):
        metric_of("alti", folder, src_lang="en", tgt_lang="de")
    with pytest.raises(UserError, match="needs --src-lang"):
        metric_of("alti", folder, tgt_lang="fr")
