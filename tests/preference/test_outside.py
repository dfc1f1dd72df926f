"""Candidates from outside the model, and selecting without references."""

import json
import shutil
from collections import Counter
from statistics import fmean

import pytest
from sacrebleu import sentence_chrf

import cplcore
from cplcore.decoding.generator import Generator
from cplcore.recipes.report import pair_tables
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.evaluation import write_text
from tests.support.preference import LOOSE_FILTERS, PREFERENCE_ROWS, candidate_values, write_candidates
from tests.support.tiny_comet import predict, write_tiny_comet

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
SYSTEMS = {"a.fr": [row["ref"][:-5] for row in PREFERENCE_ROWS], "b.fr": [row["ref"][12:] for row in PREFERENCE_ROWS]}
SOURCES = [{"doc": row["doc"], "src": row["src"]} for row in PREFERENCE_ROWS[:4]]


@pytest.fixture
def options(tiny, tmp_path):
    files = [write_text(tmp_path / name, texts) for name, texts in SYSTEMS.items()]
    data = write_jsonl(tmp_path / "corpus.jsonl", PREFERENCE_ROWS)
    return {"model": tiny(), "data": data, "add_outputs": files, "metric": "chrf", **LANGUAGES, **LOOSE_FILTERS}


def chrf_consensus(path):
    return [
        fmean(sentence_chrf(c["text"], [o["text"]]).score / 100 for o in line["candidates"] if o is not c)
        for line in read_jsonl(path)
        for c in line["candidates"]
    ]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (0.9, {"sent": "Sx>Sb", "ctx": "Cx>Cd", "cross-best": "Cx>Sa", "cross-worst": "Cx>Sb"}),
        (0.1, {"sent": "Sa>Sx", "ctx": "Cc>Cx", "cross-best": "Cc>Sa", "cross-worst": "Cc>Sb"}),
        (0.7, {"sent": "Sx>Sb", "ctx": "Cc>Cd", "cross-best": "Cc>Sa", "cross-worst": "Cc>Sb"}),
    ],
)
def test_an_outside_candidate_joins_both_pools_and_loses_no_cross_pair(score, expected):
    sampled = zip(("sent", "sent", "ctx", "ctx"), "abcd", (0.6, 0.5, 0.7, 0.4), strict=True)
    candidates = [{"origin": "other", "text": "x", "score": score}]
    candidates += [{"condition": condition, "text": text, "score": value} for condition, text, value in sampled]
    line = PREFERENCE_ROWS[0] | {"index": 0, "prompts": {"sent": "S", "ctx": "C"}, "candidates": candidates}
    pairs = cplcore.select([line], **LOOSE_FILTERS)
    assert {p.kind: f"{p.chosen_prompt}{p.chosen}>{p.rejected_prompt}{p.rejected}" for p in pairs} == expected
    for pair in pairs:
        for text, origin in ((pair.chosen, pair.chosen_origin), (pair.rejected, pair.rejected_origin)):
            assert origin == ("other" if text == "x" else "model")
    del candidates[0]["origin"]
    with pytest.raises(cplcore.UserError, match="lacks the key 'condition'"):
        cplcore.select([line])


def test_added_candidates_are_scored_recorded_and_counted(cpl, options, tmp_path):
    options |= {"max_new_tokens": 5, "samples": 1}
    plain = cpl("sample", **options | {"add_outputs": None}, out=tmp_path / "plain")
    assert "chosen from" not in plain.out and len(pair_tables({"run": tmp_path / "plain"})) == 2
    assert all('origin"' not in path.read_text() for path in (tmp_path / "plain").glob("*.jsonl"))

    printed = cpl("sample", **options, add_reference=True, out=(out := tmp_path / "out"))
    both = read_jsonl(out / "candidates.jsonl"), read_jsonl(tmp_path / "plain/candidates.jsonl")
    for n, (line, before) in enumerate(zip(*both, strict=True)):
        added = {"reference": line["ref"]} | {name: texts[n].strip() for name, texts in SYSTEMS.items()}
        assert line["candidates"][:2] == before["candidates"]
        assert [(c["origin"], c["text"], c["score"]) for c in line["candidates"][2:]] == [
            (name, text, sentence_chrf(text, [line["ref"]]).score / 100) for name, text in added.items()
        ]
    pairs, counts = read_jsonl(out / "pairs.jsonl"), json.loads((out / "run.json").read_text())["counts"]
    rejected = Counter(pair.get("rejected_origin", "model") for pair in pairs)
    assert counts["chosen_origins"] == {"reference": len(pairs)} and counts["rejected_origins"] == rejected
    assert f"chosen from: {len(pairs)} reference" in printed.out
    assert {row[2]: row[3].value for row in pair_tables({"run": out})[1].rows} == rejected


def test_outside_candidates_alone_need_no_weights_and_train(cpl, options, tiny, tmp_path):
    bare = shutil.copytree(tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    write_jsonl(
        options["data"],
        rows := [PREFERENCE_ROWS[0] | {"src": ""}, PREFERENCE_ROWS[1] | {"ref": ""}, *PREFERENCE_ROWS[2:]],
    )
    options |= {"model": bare, "samples": 0, "add_reference": True, "consensus": True}
    cpl("sample", **options, out=tmp_path / "cli")
    lines = read_jsonl(path := tmp_path / "cli/candidates.jsonl")
    assert [len(line["candidates"]) for line in lines[:2]] == [2, 3]
    assert [line["candidates"][-1]["text"] for line in lines] == [text.strip() for text in SYSTEMS["b.fr"][1:]]
    assert candidate_values(path, "score") == pytest.approx(chrf_consensus(path), abs=1e-12)

    model = cplcore.Model(tiny(), **LANGUAGES)
    given = {name: options[name] for name in ("samples", "add_reference", "consensus", "metric")}
    cplcore.sample(model, rows, add_outputs=SYSTEMS, **given, out=tmp_path / "python")
    assert (tmp_path / "python/candidates.jsonl").read_bytes() == path.read_bytes()
    sampled = cplcore.sample(model, rows[:3], metric="chrf", samples=1, max_new_tokens=1)
    assert lines[1]["prompts"] == sampled[0].prompts
    (step,) = cplcore.train(model, tmp_path / "cli/pairs.jsonl", objective="cpl", max_steps=1)
    assert step["loss"] > 0


def test_wrong_counts_and_contradictions_are_refused_before_any_work(cpl, options, tmp_path, monkeypatch):
    monkeypatch.setattr(Generator, "run", lambda *_: pytest.fail("sampling started"))
    short, sources = write_text(tmp_path / "short.fr", ["a"] * 3), write_jsonl(tmp_path / "sources.jsonl", SOURCES)
    (tmp_path / "qe.py").write_text("def qe(*_): pass\nqe.needs_reference = False")
    for message, changes in {
        f"short.fr has 3 lines, but {options['data']} has {len(PREFERENCE_ROWS)} segments": {"add_outputs": short},
        "--samples 0 needs": {"samples": 0, "add_outputs": options["add_outputs"][:1]},
        "no reference translations": {"data": sources, "add_outputs": None, "add_reference": True, "consensus": True},
        "to go without, add --consensus": {"data": sources, "add_outputs": None},
        "reads no reference": {"consensus": True, "metric": f"{tmp_path}/qe.py:qe"},
        "rename it": {"add_outputs": write_text(tmp_path / "model", SYSTEMS["a.fr"])},
        "selects among those in its file": {"candidates": short, "model": None, "data": None},
        "--min-length-ratio 2 is above": {"min_length_ratio": 2, "max_length_ratio": 1},
    }.items():
        assert message in cpl.fails("sample", **options | changes, out=tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_a_recipe_checks_and_follows_its_outside_files(cpl, options, tiny, tmp_path):
    keys = options | {"model": str(tiny()), "data": "corpus.jsonl", "add_outputs": list(SYSTEMS), "consensus": True}
    stages = "[stages.pairs]\ncommand = 'sample'\nsamples = 0\n"
    stages += "[stages.again]\ncommand = 'sample'\ncandidates = '@pairs/candidates.jsonl'\n"
    stages += "[stages.test]\ncommand = 'eval'\ndata = 'corpus.jsonl'\nmbr = 2\nmax_new_tokens = 1\nresamples = 100\n"
    common = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    (recipe := tmp_path / "recipe.toml").write_text(f"[common]\n{common}{stages}")
    cpl("run", recipe, out=(out := tmp_path / "out"))
    assert (out / "pairs/pairs.jsonl").read_bytes() == (out / "again/pairs.jsonl").read_bytes()
    assert "Where the pairs came from" in (out / "report.html").read_text()
    write_text(tmp_path / "b.fr", SYSTEMS["b.fr"][::-1])
    assert "changed" in cpl("run", recipe, out=out, dry_run=True).out
    write_text(tmp_path / "b.fr", ["a"])
    assert "b.fr has 1 lines" in cpl.fails("run", recipe, out=out, dry_run=True)


def test_a_quality_estimator_takes_a_source_alone_through_to_training(tiny, tmp_path):
    model, kiwi = cplcore.Model(tiny(), **LANGUAGES), write_tiny_comet(tmp_path, "kiwi")
    lines = cplcore.sample(model, SOURCES, metric="cometkiwi", metric_models=f"cometkiwi={kiwi}", max_new_tokens=8)
    expected = predict(kiwi, [{"src": line.src, "mt": c.text} for line in lines for c in line.candidates])
    assert [c.score for line in lines for c in line.candidates] == pytest.approx(expected, abs=1e-5)
    (step,) = cplcore.train(model, cplcore.select(lines, **LOOSE_FILTERS), objective="cpl", max_steps=1)
    assert step["loss"] > 0


def test_a_files_consensus_is_stored_and_holds_only_among_the_same_candidates(cpl, tmp_path):
    lines = [line | {"ref": ""} for line in read_jsonl(write_candidates(tmp_path / "given.jsonl"))]
    options = {"metric": "chrf", "out": tmp_path, **LOOSE_FILTERS}
    assert "add --consensus" in cpl.fails("sample", candidates=write_jsonl(tmp_path / "given.jsonl", lines), **options)
    cpl("sample", candidates=tmp_path / "given.jsonl", consensus=True, **options)
    path = tmp_path / "candidates.jsonl"
    assert candidate_values(path, "score") == pytest.approx(chrf_consensus(path), abs=1e-12)
    assert "computing" not in cpl("sample", candidates=path, consensus=True, **options).err
    write_jsonl(path, [line | {"candidates": line["candidates"][1:]} for line in read_jsonl(path)])
    cpl("sample", candidates=path, consensus=True, **options)
    assert candidate_values(path, "chrf consensus") == pytest.approx(chrf_consensus(path), abs=1e-12)


def test_wmt22s_systems_line_up_with_its_source(tiny):
    systems = sorted(shared("wmt22").glob("*.hyp.*"))[:2]
    corpus = cplcore.read_corpus(shared("wmt22/generaltest2022.en-de.src.en"), src_lang="en", tgt_lang="de")

    def shared_words(sources, outputs, references):
        return [len({*a.split()} & {*b.split()}) / len({*b.split()}) for a, b in zip(outputs, references, strict=True)]

    model = cplcore.Model(tiny())
    lines = cplcore.sample(model, corpus, samples=0, add_outputs=systems, metric=shared_words, consensus=True)
    assert [line.candidates[1].text for line in lines] == [*map(str.strip, systems[1].read_text().splitlines())]
    assert len(cplcore.select(lines)) > 500
