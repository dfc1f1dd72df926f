"""The values that the commands choose, as docs/defaults.md gives them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cplcore
from cplcore.defaults import split_sizes, training_defaults
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import interrupted
from tests.support.tiny_models import DEMO
from tests.support.training import assert_identical

T5, LANGUAGES = "google-t5/t5-small", {"src_lang": "en", "tgt_lang": "fr"}
SPLITS = ("sft", "preference", "test")


def settings_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def write_corpus(folder, documents, length, gap="\n"):
    for language, word in (("en", "Line"), ("de", "Satz")):
        texts = ("".join(f"{word} {d} {n}\n" for n in range(length)) for d in range(documents))
        (folder / f"corpus.{language}").write_text(gap.join(texts))
    return folder / "corpus.en", "--ref", folder / "corpus.de"


@pytest.mark.parametrize(
    ("documents", "length", "gap", "options", "sentences"),
    [
        (78, 10, "\n", {}, [500, 140, 140]),
        (3, 5, "\n", {}, [5, 5, 5]),
        (1000, 1, "", {}, [638, 181, 181]),
        (2, 380, "\n", {}, [532, 114, 114]),
        (78, 10, "\n", {"sft_sentences": 95}, [100, 340, 340]),
        (78, 10, "\n", {"test_docs": 0, "validation_docs": 8}, [540, 160, 0]),
    ],
)
def test_a_small_corpus_is_split_in_the_papers_proportions(cpl, tmp_path, documents, length, gap, options, sentences):
    printed = cpl("corpus", *write_corpus(tmp_path, documents, length, gap), **options, out=tmp_path / "split").err
    splits = [read_jsonl(tmp_path / f"split/{name}.jsonl") for name in SPLITS]
    assert list(map(len, splits)) == sentences and printed.count("chose --") == 1
    assert {(row["src_lang"], row["tgt_lang"]) for rows in splits for row in rows} == {("en", "de")}


@given(st.lists(st.integers(1, 3000), min_size=3, max_size=400), st.booleans())
def test_the_chosen_sizes_always_fit(lengths, has_documents):
    lengths = lengths if has_documents else [1] * len(lengths)
    sizes = split_sizes(lengths, {}, has_documents)
    assert min(sizes.values()) > 0 and sizes["sft"] <= 20_000
    assert sum(lengths[: len(lengths) - sizes["preference"] - sizes["test"]]) >= sizes["sft"]


@pytest.mark.parametrize("options", [{}, {"both_directions": True}, {"validation_docs": 2}], ids=str)
def test_no_held_out_sentence_is_trained_on(cpl, tiny, tmp_path, options):
    def row(document, index):
        greeting = {"src": "Hello." if document % 2 else " HELLO. ", "ref": f"Hallo {document}"}
        return {
            "doc": str(document),
            **({"src": f"{document} {index}", "ref": f"{index} / {document}"} if index else greeting),
        }

    data = write_jsonl(tmp_path / "chats.jsonl", [row(document, index) for document in range(12) for index in range(3)])
    cpl("corpus", data, **LANGUAGES, **options, out=tmp_path / "split")
    test, *trained = (cplcore.read_corpus(tmp_path / f"split/{name}.jsonl") for name in SPLITS[::-1])
    assert sum("hello" in sentence.src.lower() for sentence in test) > 0
    for corpus in trained:
        assert not [s for s in corpus.complete_sentences() if "hello" in f"{s.src} {s.ref}".lower()]
        assert "hello" in corpus[0].src.lower()  # as context
    drawn = cplcore.sample(cplcore.Model(tiny()), trained[0], metric="chrf", consensus=True, max_new_tokens=1)
    assert drawn and not [line for line in drawn if "hello" in line.src.lower()]


def test_a_corpus_that_repeats_its_test_split_is_refused(cpl, tmp_path):
    rows = [{"doc": str(document), "src": "Again.", "ref": "Encore."} for document in range(9)]
    assert "among the held-out ones" in cpl.fails("corpus", write_jsonl(tmp_path / "a.jsonl", rows), out=tmp_path / "b")


@pytest.mark.parametrize(
    ("case", "chosen"),
    [
        ((False, 20_000, 40_000, True, 4096, True), {}),
        ((False, 20_000, 20_000, True, 576, True), {}),
        ((True, 5628, 16_506, True, 4096, True), {}),
        ((False, 2000, 4000, True, 4096, True), {"batch_size": 32, "lr": 1e-4}),
        ((True, 300, 900, True, 4096, True), {"batch_size": 16, "lr": 5e-5}),
        ((False, 20_000, 40_000, False, 512, True), {"batch_size": 256, "lr": 1e-3}),
        ((False, 250, 500, False, 512, False), {"batch_size": 8, "lr": 5e-5}),
    ],
)
def test_the_papers_case_keeps_its_batch_and_rate(case, chosen):
    assert training_defaults(*case) == chosen


@pytest.fixture
def t5_job(translator, tmp_path):
    data = write_jsonl(tmp_path / "corpus.jsonl", read_jsonl(DEMO["sft"])[:6])
    return {"objective": "sft", "model": translator("t5"), "data": data, "max_steps": 1, **LANGUAGES}


def test_training_says_what_it_chose_and_a_preset_or_an_option_wins(cpl, t5_job, tmp_path):
    runs = {"chosen": {}, "preset": {"preset": "paper"}, "given": {"lr": 5e-5, "context_tokens": 9}}
    printed = {name: cpl("train", **t5_job, **options, out=tmp_path / name).err for name, options in runs.items()}
    values = [[settings_of(tmp_path / name)[key] for key in ("batch_size", "lr", "source_before")] for name in runs]
    assert values == [[8, values[0][1], 1], [256, 5e-5, None], [8, 5e-5, None]] and values[0][1] > 1e-3
    assert f"chose --batch-size 8, --lr {values[0][1]:g}, --source-before 1\n" in printed["chosen"]
    assert "chose" not in printed["preset"]


def test_a_resumed_run_keeps_the_values_that_it_began_with(cpl, t5_job, tmp_path):
    job = t5_job | {"max_steps": 2}
    cpl("train", **job, preset="paper", out=tmp_path / "whole")
    with interrupted("train"):
        cpl._run(["train"], job | {"preset": "paper", "out": tmp_path / "parts"})
    assert "chose" not in cpl("train", **job, out=tmp_path / "parts").err
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_a_sentence_with_more_pairs_than_the_chosen_batch_is_split(tiny):
    rows = [{"prompt": "Count.", "chosen": f"{n}", "rejected": "no"} for n in range(40)]
    lines = cplcore.train(cplcore.Model(tiny()), rows, objective="cpo", epochs=1)
    assert len(lines) == 3 and sum(line["pairs"] for line in lines) == 40


def ranked_by(metric, scores, texts=("Oui.", "Non.")):
    candidates = [
        {"condition": "sent", "text": text, "score": score, "scores": {metric: score} if metric else {}}
        for text, score in zip(texts, scores, strict=True)
    ]
    return {"doc": "a", "index": 0, "src": "Yes.", "ref": "Si.", "prompts": {"sent": "p"}, "candidates": candidates}


LONG = "un deux trois quatre cinq six", "un deux trois quatre cinq sept"


@pytest.mark.parametrize(
    ("line", "sentences", "options", "is_kept"),
    [
        (ranked_by("chrf", [0.9, 0.05]), 1, {}, True),
        (ranked_by("chrf consensus", [0.9, 0.05]), 1000, {}, True),
        (ranked_by("chrf", [0.9, 0.05]), 1, {"preset": "paper"}, False),
        (ranked_by("chrf", [0.9, 0.05]), 1, {"max_margin": 0.5}, False),
        (ranked_by("chrf", [0.9, 0.8999]), 1, {}, False),
        (ranked_by("mine.py:score", [-7.0, -7.0001]), 1, {}, True),
        (ranked_by("mine.py:score", [-7.0, -7.0]), 1, {}, False),
        (ranked_by("comet-mean", [0.9, 0.85]), 999, {}, True),
        (ranked_by("comet-mean", [0.9, 0.85]), 1000, {}, False),
        (ranked_by("comet-mean", [0.9, 0.85], LONG), 1000, {}, True),
        (ranked_by("comet-mean", [0.9, 0.7], LONG), 1, {}, False),
        (ranked_by(None, [0.9, 0.85]), 1, {}, False),
        (ranked_by("chrf", [0.9, 0.05]), 1, {"min_margin": 0.5}, True),
        (ranked_by("comet-mean", [0.9, 0.7], LONG), 1, {"min_margin": 0.15}, True),
        (ranked_by("comet-mean", [0.9, 0.85]), 1000, {"max_words": 5}, True),
    ],
)
def test_the_filters_suit_the_metric(line, sentences, options, is_kept):
    if is_kept:
        assert len(cplcore.select([line] * sentences, **options)) == sentences
    else:
        with pytest.raises(cplcore.UserError, match="no pair survives"):
            cplcore.select([line] * sentences, **options)


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"max_margin": 0.3}], ids=str)
def test_adding_the_reference_loses_no_pair(tiny, options):
    rows, model = read_jsonl(DEMO["sft"]), cplcore.Model(tiny(), **LANGUAGES)
    outputs = {name: [row["ref"][:cut] for row in rows] for name, cut in (("a", -9), ("b", -12))}
    job = {"samples": 0, "add_outputs": outputs, "metric": "chrf"}
    before, after = (
        cplcore.select(cplcore.sample(model, rows, **job, add_reference=a), **options) for a in (False, True)
    )
    assert {(pair.name, pair.kind) for pair in before} <= {(pair.name, pair.kind) for pair in after}
    assert options or {pair.chosen_origin for pair in after} == {"reference"}


def test_texts_may_come_from_a_generator_but_not_as_one_string(tiny):
    translator, texts = cplcore.Translator(tiny(), max_new_tokens=3, **LANGUAGES), ["Hello.", "Good night."]
    assert translator.translate(iter(texts)) == translator.translate(texts) != []
    assert translator.translate_documents(iter(document) for document in [texts]) == [translator.translate(texts)]
    with pytest.raises(cplcore.UserError, match="pass a list"):
        cplcore.translate(cplcore.Model(tiny(), **LANGUAGES), "Hello world.")


@pytest.mark.slow
def test_an_untuned_t5_is_never_given_context_unasked(tmp_path):
    rows, model = read_jsonl(DEMO["test"])[:3], cplcore.Model(T5, **LANGUAGES)
    sources = [row["src"] for row in rows]
    alone = cplcore.translate(model, sources, condition="sent")
    assert cplcore.Translator(T5, **LANGUAGES).translate(sources) == cplcore.translate(model, sources) == alone
    assert cplcore.translate(model, sources, condition="ctx") != alone
    assert list(cplcore.evaluate(model, rows, resamples=100).scores["systems"]) == ["sent"]
    assert [list(line.prompts) for line in cplcore.sample(model, rows, metric="chrf", samples=1)] == [["sent"]] * 3


@pytest.mark.slow
def test_a_few_steps_with_context_do_not_count_as_having_learned_it(cpl, tmp_path):
    """The demo's test shows the other side: a model that has learned it is evaluated under both conditions."""
    rows = write_jsonl(tmp_path / "rows.jsonl", read_jsonl(DEMO["sft"])[:8])
    for name, options in {"both": {}, "ctx": {"condition": "ctx"}}.items():
        job = {"objective": "sft", "model": T5, "data": rows, "max_steps": 1, "lr": 1e-5, **LANGUAGES, **options}
        assert "it cannot use context yet" in cpl("train", **job, out=tmp_path / name).err
        assert "learned_context" not in (tmp_path / name / "adapter/cpl.json").read_text()
    printed = cpl("translate", model=T5, adapter=tmp_path / "both/adapter", data=rows, out=tmp_path / "out.fr").err
    assert "chose --condition sent" in printed


def test_one_recipe_goes_from_two_files_to_the_export_and_the_report(cpl, tiny, tmp_path):
    rows = [row for path in DEMO.values() for row in read_jsonl(path)]
    for language, key in (("en", "src"), ("fr", "ref")):
        texts = ("".join(row[key] + "\n" for row in rows[start : start + 4]) for start in range(0, 24, 4))
        (tmp_path / f"corpus.{language}").write_text("\n".join(texts))
    files = [f"data={tmp_path}/corpus.en", f"ref={tmp_path}/corpus.fr"]
    cpl(
        "run",
        "own-corpus",
        set=[f"model={tiny(terse=True)}", *files, "metric=chrf", "max_new_tokens=9"],
        out=tmp_path / "run",
    )
    assert json.loads((tmp_path / "run/export/cpl.json").read_text())["tgt_lang"] == "fr"
    assert all(
        (tmp_path / "run" / name).exists() for name in ("report.html", "cpl/adapter", "export/model.safetensors")
    )


def test_one_recipe_takes_a_mix_of_parallel_files(cpl, tiny, tmp_path):
    data, _, ref = write_corpus(tmp_path, 6, 2)
    (other := tmp_path / "corpus.fr").write_text(ref.read_text().replace("Satz", "Phrase"))
    mix = [f'data=["{data}","{data}"]', f'ref=["{ref}","{other}"]', "directions=en-de,en-fr"]
    cpl("run", "own-corpus", set=[f"model={tiny()}", *mix, "metric=chrf"], only=["split", "sft"], out=tmp_path / "run")
    assert {row["tgt_lang"] for row in read_jsonl(tmp_path / "run/split/sft.jsonl")} == {"de", "fr"}
    assert (tmp_path / "run/sft/adapter").is_dir()


def test_a_held_out_sentence_is_known_in_another_unicode_form(cpl, tmp_path):
    rows = [{"doc": str(n), "src": f"caf\u00e9 {n}", "ref": f"th\u00e9 {n}"} for n in range(11)]
    rows[0] |= {"src": "cafe\u0301 10", "ref": "the\u0301 10"}
    printed = cpl("corpus", write_jsonl(tmp_path / "rows.jsonl", rows), out=tmp_path / "split").err
    assert read_jsonl(tmp_path / "split/sft.jsonl")[0]["context_only"] and "sft: 1 sentences" in printed
    assert "not read" not in cpl("corpus", tmp_path / "split/sft.jsonl").err


@pytest.mark.parametrize(("condition", "still_reads_context"), [("both", True), ("sent", False)])
def test_only_training_without_context_can_take_the_verdict_back(
    cpl, t5_job, tmp_path, monkeypatch, condition, still_reads_context
):
    """On a few sentences that the model has just been trained on, `ctx` can be far behind by chance."""
    for name, tolerance, options in (
        ("first", 101, {}),
        ("second", -101, {"adapter": tmp_path / "first/adapter", "condition": condition}),
    ):
        monkeypatch.setattr("cplcore.training.results._MAX_CHRF_LOST", tolerance)
        cpl("train", **t5_job, **options, out=tmp_path / name)
    assert ("learned_context" in (tmp_path / "second/adapter/cpl.json").read_text()) == still_reads_context


@pytest.mark.parametrize("options", [{}, {"shuffle": "pairs"}, {"batch_size": 1}], ids=str)
def test_context_is_measured_however_the_examples_are_grouped(cpl, t5_job, tmp_path, options):
    assert "trained sentences: it can" in cpl("train", **t5_job, **options, out=tmp_path / "run").err
