"""The COMET family against unbabel-comet's `predict`, on small random checkpoints."""

import gc
import json
import shutil
import sys
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cplcore
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.metrics import comet
from cplcore.metrics.loading import load_metric
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks
from cplcore.settings import RANKING_DTYPES, MetricSettings
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.metrics import DEVICES, make_metric
from tests.support.tiny_comet import predict, write_tiny_comet
from tests.support.tiny_models import DEMO, LFS_POINTER

ROWS = [Segment(**json.loads(line)) for line in DEMO["preference"].read_text().splitlines()]
SENTENCES = place_in_documents(row._replace(doc="ab"[number // 9]) for number, row in enumerate(ROWS))
CANDIDATES = [[s.ref, s.ref[: len(s.ref) // 2], "", s.src, f" {s.ref}  <pad>\n猫 ", s.ref] for s in SENTENCES]


def score_columns(metric, sentences, candidates):
    repeated = [sentence for sentence, texts in zip(sentences, candidates, strict=True) for _ in texts]
    return metric.score_candidates(repeated, [text for texts in candidates for text in texts])


def candidate_scores(metric, sentences, candidates):
    return np.reshape(score_columns(metric, sentences, candidates)[metric.name], (len(sentences), -1)).tolist()


def comet_samples(sentences, candidates, preset=None):
    def joined(sentence, side, text):
        count = {None: 0, "paper": 2, "released": 5}[preset]
        earlier = [getattr(row, side) for row in sentence.document[max(0, sentence.index - count) : sentence.index]]
        return " </s> ".join([*(["\n".join(earlier)] if earlier and preset == "released" else earlier), text])

    return [
        {"src": joined(s, "src", s.src), "mt": joined(s, "ref", text), "ref": joined(s, "ref", s.ref)}
        for s, texts in zip(sentences, candidates, strict=True)
        for text in texts
    ]


def assert_scores(ours, theirs):
    assert np.std(theirs) > 1e-3 or len(theirs) < 3  # or the tolerance would say nothing
    np.testing.assert_allclose(np.ravel(ours), theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("comet", "regression", {}),
        ("comet", "regression", {"layer": 1, "final_activation": "Sigmoid"}),
        ("comet", "regression", {"pool": "max"}),
        ("cometkiwi", "referenceless", {}),
        ("cometkiwi", "kiwi", {}),
        ("xcomet", "xcomet", {}),
        ("cometkiwi", "xcomet", {}),
    ],
)
def test_each_kind_of_model_scores_as_predict_does(checkpoint, name, kind, changes):
    folder = checkpoint(kind, **changes)
    metric, samples = make_metric(name, folder), comet_samples(SENTENCES, CANDIDATES)
    assert metric.needs_source and metric.needs_reference == (name != "cometkiwi")
    if name == "cometkiwi":
        samples = [{"src": sample["src"], "mt": sample["mt"]} for sample in samples]
    assert_scores(candidate_scores(metric, SENTENCES, CANDIDATES), predict(folder, samples))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["paper", "released"])
def test_d_comet_and_the_mean_score_as_predict_does(checkpoint, preset, device):
    pytest.importorskip("comet")
    folder = checkpoint("regression")
    plain = predict(folder, comet_samples(SENTENCES, CANDIDATES))
    in_context = predict(folder, comet_samples(SENTENCES, CANDIDATES, preset), context=True)
    assert np.abs(plain - in_context).max() > 1e-2
    parts = score_columns(make_metric("comet-mean", folder, device, preset=preset), SENTENCES, CANDIDATES)
    assert_scores(parts["comet"], plain)
    assert_scores(parts["d-comet"], in_context)
    assert_scores(parts["comet-mean"], (plain + in_context) / 2)
    # Alone, a sentence still has its document, and the metric serves twice in one process.
    alone = make_metric("d-comet", folder, device, comet_context=preset)
    assert_scores([candidate_scores(alone, [s], [c]) for s, c in zip(SENTENCES, CANDIDATES, strict=True)], in_context)


def encoder_inputs(metric):
    rows = []
    encoder = metric.model.model.encoder
    encoder.register_forward_pre_hook(lambda _, a: rows.extend(i[m > 0].tolist() for i, m in zip(*a, strict=True)))
    return rows


def test_the_encoder_reads_what_the_tokenizer_makes_of_the_joined_text(checkpoint):
    metrics = {
        preset: make_metric("d-comet", checkpoint("regression"), preset=preset) for preset in ("paper", "released")
    }
    seen = {preset: encoder_inputs(metric) for preset, metric in metrics.items()}
    text = st.lists(st.sampled_from(["le", "a", " ", "  ", "\n", "</s>", "<s>", "é", "猫"]), max_size=5).map("".join)

    @settings(max_examples=25)
    @given(st.lists(text.filter(str.strip), min_size=1, max_size=7), text, st.sampled_from(list(metrics)))
    def check(texts, output, preset):
        last = place_in_documents(Segment("d", text, text[::-1]) for text in texts)[-1:]
        seen[preset].clear()
        candidate_scores(metrics[preset], last, [[output]])
        expected = metrics[preset].model.tokenizer(list(comet_samples(last, [[output]], preset)[0].values()))
        assert set(map(tuple, seen[preset])) == set(map(tuple, expected["input_ids"]))

    check()


def test_each_distinct_text_is_embedded_once_and_equal_candidates_tie_exactly(checkpoint):
    metric = make_metric("comet-mean", checkpoint("regression"))
    seen = encoder_inputs(metric)
    scores = candidate_scores(metric, SENTENCES, CANDIDATES)
    samples = comet_samples(SENTENCES, CANDIDATES) + comet_samples(SENTENCES, CANDIDATES, "paper")
    assert len(seen) == len({text for sample in samples for text in sample.values()})
    assert all(row[0] == row[-1] for row in scores)


def test_a_second_system_embeds_only_its_outputs(checkpoint):
    metric = make_metric("comet", checkpoint("regression"))
    metric.statistics(SENTENCES, [texts[1] for texts in CANDIDATES])
    seen = encoder_inputs(metric)
    metric.statistics(SENTENCES, [texts[4] for texts in CANDIDATES])
    assert len(seen) == len(SENTENCES)


def test_long_context_is_cut_from_the_left(checkpoint):
    folder = checkpoint("regression")
    long = " ".join(["le"] * 300 + ["la"] * 400)
    last = place_in_documents([Segment("d", long, long), ROWS[0]._replace(doc="d")])[-1:]
    metric = make_metric("d-comet", folder)
    tokenizer, output = metric.model.tokenizer, ROWS[1].ref

    def fitted(text):
        excess = len(tokenizer(f"{long} </s> {text}")["input_ids"]) - 510
        return f"{' '.join(long.split()[excess:])} </s> {text}"

    sample = {"src": fitted(last[0].src), "mt": fitted(output), "ref": fitted(last[0].ref)}
    (row,) = metric.statistics(last, [output])
    assert_scores(row[:1], predict(folder, [sample], context=True))
    assert metric.counts(row) == {"over-long": 0, "context cut": 1}


def test_an_over_long_segment_is_counted_and_read_to_its_end(checkpoint):
    folder = checkpoint("regression")
    metric, fits = make_metric("comet", folder), " ".join(["le"] * 508)
    outputs = [fits, fits + " la" * 200, fits + " de" * 200]
    rows = metric.statistics(SENTENCES[:1] * 3, outputs)
    theirs = predict(folder, comet_samples(SENTENCES[:1], [outputs]))
    assert_scores(rows[:1, 0], theirs[:1])
    assert [metric.counts(row)["over-long"] for row in rows] == [0, 1, 1]
    assert np.ptp(theirs) < 1e-6 and abs(rows[1, 0] - rows[2, 0]) > 1e-4

    model = metric.model.model
    embed = lambda text: model.get_sentence_embedding(**model.encoder.prepare_sample([text]))  # noqa: E731
    whole = (510 * embed(fits) + 202 * embed(" la" * 200)) / 712
    assert_scores(rows[1:2, 0], model.estimate(embed(SENTENCES[0].src), whole, embed(SENTENCES[0].ref)).score.tolist())


def test_a_joint_model_counts_inputs_that_overflow_together(checkpoint):
    metric = make_metric("cometkiwi", checkpoint("kiwi"))
    sentences = place_in_documents([Segment(None, " le" * 300, None)] * 2)
    rows = metric.statistics(sentences, [" la" * 208, " la" * 209])
    assert [metric.counts(row)["over-long"] for row in rows] == [0, 1]


@pytest.mark.parametrize("index", [0, 3])
def test_a_separator_inside_a_segment_does_not_move_the_pooling(checkpoint, index):
    folder, sentence, output = checkpoint("regression"), SENTENCES[index], "le chat dort </s> la nuit"
    metric = make_metric("d-comet", folder)
    model, (sample,) = metric.model.model, comet_samples([sentence], [[output]], "paper")

    def embed(joined, segment):
        inputs = model.encoder.prepare_sample([joined])
        states = model.layerwise_attention(model.encoder(**inputs)["all_layers"], inputs["attention_mask"])[0]
        length = len(model.encoder.tokenizer(segment)["input_ids"]) - 1
        return torch.cat([states[:1], states[-length:]]).mean(0, keepdim=True)

    sides = embed(sample["src"], sentence.src), embed(sample["mt"], output), embed(sample["ref"], sentence.ref)
    ours = candidate_scores(metric, [sentence], [[output]])
    assert_scores(ours, model.estimate(*sides).score.tolist())
    assert abs(ours[0][0] - predict(folder, [sample], context=True)[0]) > 1e-3


def test_the_reported_mean_can_leave_out_each_documents_first_sentences(checkpoint):
    folder, outputs = checkpoint("regression"), [texts[1] for texts in CANDIDATES]
    theirs = predict(folder, comet_samples(SENTENCES, [[text] for text in outputs], "released"), context=True)
    signatures = set()
    for skip in (0, 5):
        metric = make_metric("d-comet", folder, preset="released", comet_skip=skip)
        expected = 100 * theirs[[sentence.index >= skip for sentence in SENTENCES]].mean()
        assert metric.aggregate(metric.statistics(SENTENCES, outputs).sum(0)) == pytest.approx(expected, abs=1e-4)
        signatures.add(metric.signature)
    assert len(signatures | {make_metric("d-comet", folder).signature}) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_weights_are_loaded_late_and_once_and_wait_on_the_host(checkpoint, device):
    pytest.importorskip("comet")
    file = checkpoint("regression", seed=1) / "checkpoints/model.ckpt"
    metric, in_context = (make_metric(name, file, device) for name in ("comet", "d-comet"))
    assert metric.signature and "model" not in vars(metric)
    first = candidate_scores(metric, SENTENCES, CANDIDATES)
    encoder = weakref.ref(metric.model.model.encoder)
    metric.release()
    assert all(weight.is_cpu for weight in encoder().parameters()) and in_context.model is metric.model
    assert candidate_scores(metric, SENTENCES, CANDIDATES) == first
    del metric, in_context
    gc.collect()
    assert encoder() is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "kind"), [("comet-mean", "regression"), ("cometkiwi", "kiwi"), ("xcomet", "xcomet")])
def test_16_bits_move_the_scores_a_little_and_are_in_the_signature(checkpoint, name, kind, device):
    pytest.importorskip("comet")
    exact = make_metric(name, checkpoint(kind), device)
    expected = candidate_scores(exact, SENTENCES[:4], CANDIDATES[:4])
    assert exact.signature == make_metric(name, checkpoint(kind), comet_dtype="float32").signature
    for dtype, tolerance in {"float16": 2e-3, "bfloat16": 2e-2}.items():
        half = make_metric(name, checkpoint(kind), device, comet_dtype=dtype)
        assert (
            0 < np.abs(np.subtract(candidate_scores(half, SENTENCES[:4], CANDIDATES[:4]), expected)).max() < tolerance
        )
        assert half.signature.replace(f"|dtype:{dtype}", "") == exact.signature != half.signature


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "kind"), [("comet", "regression"), ("cometkiwi", "kiwi"), ("xcomet", "xcomet")])
def test_what_overflows_in_float16_gets_its_float32_score(checkpoint, tmp_path, name, kind, device):
    folder = shutil.copytree(checkpoint(kind), tmp_path / "comet")
    tokenizer, saved = make_metric(name, folder).model.tokenizer, torch.load(folder / "checkpoints/model.ckpt")
    sentence, texts = SENTENCES[0], [SENTENCES[0].ref, SENTENCES[5].ref]
    ids = [set(tokenizer(text)["input_ids"]) for text in (f"{sentence.src} {sentence.ref}", texts[1])]
    saved["state_dict"]["encoder.model.embeddings.word_embeddings.weight"][min(ids[1] - ids[0]), 0] = 1e5
    torch.save(saved, folder / "checkpoints/model.ckpt")
    exact, half = (make_metric(name, folder, device, comet_dtype=dtype) for dtype in ("float32", "float16"))
    for _ in range(2):  # the two take turns with one model
        scores = [candidate_scores(metric, [sentence], [texts])[0] for metric in (half, exact)]
        finite, overflowing = np.abs(np.subtract(*scores))
        assert overflowing < 1e-6 < finite < 2e-3


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_ranks_in_float16_and_reports_in_float32(checkpoint, tiny, monkeypatch, device):
    monkeypatch.setitem(RANKING_DTYPES, "cpu", RANKING_DTYPES["cuda"])
    dtypes, to_float32 = [], comet._states_to_float32

    def recording_hook(module, inputs, outputs):
        dtypes.append(outputs["wordemb"].dtype)
        return to_float32(module, inputs, outputs)

    monkeypatch.setattr(comet, "_states_to_float32", recording_hook)
    model, rows = cplcore.Model(tiny(), src_lang="en", tgt_lang="fr", device=device), read_jsonl(DEMO["test"])[:2]
    folder = checkpoint("regression", seed=7)  # no other test's, whose model may still be loaded with the real hook
    options = {"metric_models": f"comet={folder}", "max_new_tokens": 3}

    def with_dtypes(function, **more_options):
        dtypes.clear()
        return function(model, rows, **options, **more_options), set(dtypes)

    lines, used = with_dtypes(cplcore.sample, metric="comet")
    assert used == {torch.float16} and lines[0].scored_with["comet"]["dtype"] == "float16"
    lines, used = with_dtypes(cplcore.sample, metric="comet", comet_dtype="float32")
    assert used == {torch.float32} and "dtype" not in lines[0].scored_with["comet"]
    assert with_dtypes(cplcore.translate, mbr=2, mbr_metric="comet")[1] == {torch.float16}
    assert with_dtypes(cplcore.evaluate, metrics="comet", resamples=100)[1] == {torch.float32}


def test_stored_scores_are_reused_unless_another_dtype_is_given(cpl, checkpoint, tmp_path):
    texts = [{"condition": "sent", "text": text, "score": 0} for text in CANDIDATES[0][:2]]
    row = {
        "doc": "a",
        "index": 0,
        "src": ROWS[0].src,
        "ref": ROWS[0].ref,
        "prompts": {"sent": "p"},
        "candidates": texts,
    }
    file = write_jsonl(tmp_path / "0.jsonl", [row])
    options = {"metric": "comet", "metric_models": f"comet={checkpoint('regression')}"}
    options |= {"min_words": 0, "min_score": -9, "min_margin": 0, "max_margin": 9}
    steps = [(None, True), ("float32", False), ("float16", True), ("float16", False), (None, False), ("float32", True)]
    for number, (dtype, is_computed) in enumerate(steps):
        cpl("sample", candidates=file, **options, comet_dtype=dtype, out=(out := tmp_path / str(number)))
        assert (out / "candidates.jsonl").exists() == is_computed
        file = out / "candidates.jsonl" if is_computed else file


def test_a_model_that_cannot_give_the_metric_is_refused(checkpoint):
    with pytest.raises(UserError, match="needs references"):
        make_metric("cometkiwi", checkpoint("regression"))
    with pytest.raises(UserError, match="regression model with average pooling"):
        make_metric("comet-mean", checkpoint("xcomet"))


def test_damaged_checkpoints_are_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("regression"), tmp_path / "comet")
    file = folder / "checkpoints/model.ckpt"
    saved = torch.load(file)
    del saved["state_dict"]["estimator.ff.0.weight"]
    for damage, message in [
        (lambda: torch.save(saved, file), "not in the checkpoint.*estimator"),
        (lambda: file.write_bytes(file.read_bytes()[:999]), "cannot load"),
        (file.unlink, "has no checkpoints/model.ckpt"),
        (lambda: (folder / "hparams.yaml").write_text("["), "cannot load .*hparams.yaml"),
        (lambda: shutil.rmtree(folder), "no such folder"),
    ]:
        damage()
        with pytest.raises(UserError, match=message):
            candidate_scores(make_metric("comet", folder), SENTENCES, CANDIDATES)


@pytest.mark.parametrize("absent", ["comet", "pkg_resources"])
def test_a_missing_extra_names_its_command(monkeypatch, absent):
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(UserError, match="needs the extra `comet`"):
        load_metric("comet-mean", MetricSettings(), Ranks("cpu"))


def test_the_signature_covers_the_hyperparameters_and_the_encoders_files(tmp_path):
    folder, found = write_tiny_comet(tmp_path, layer_transformation="sparsemax"), {}
    for name, old, new in [
        ("hparams.yaml", "", ""),
        ("hparams.yaml", "sparsemax", "sparsemax_patch"),
        ("encoder/config.json", '"gelu"', '"relu"'),
    ]:
        (folder / name).write_text((folder / name).read_text().replace(old, new))
        metric = make_metric("comet", folder)
        found[metric.signature] = candidate_scores(metric, SENTENCES[:1], [["le chat"]])[0][0]
    assert len(set(found.values())) == 3


@pytest.mark.parametrize("name", ["checkpoints/model.ckpt", "encoder/tokenizer.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (write_tiny_comet(tmp_path) / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
        candidate_scores(make_metric("comet", tmp_path), SENTENCES, CANDIDATES)
