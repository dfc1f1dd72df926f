"""The metrics `placeholders`, `terms` and `ter`, weighted sums, and a user's function that reads other columns."""

import random
import unicodedata

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

import cplcore
from cplcore.corpus.termbase import read_termbase
from cplcore.decoding.generator import Generator, Translation
from cplcore.metrics import weighted_parts
from cplcore.metrics.loading import load_metric
from cplcore.metrics.rules import placeholders
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction, MetricSettings
from tests.corpus.corpus_files import write_workbook
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.decoding import ROWS
from tests.support.evaluation import scores_in, write_text

EN_DE = {"src_lang": "en", "tgt_lang": "de"}


def candidate_scores(name, rows, outputs, **options):
    corpus = cplcore.read_corpus(rows, **{key: options[key] for key in EN_DE if key in options})
    metric = load_metric(name, MetricSettings.checked(options), Ranks("cpu"), corpus, to_rank=True)
    return metric.score_candidates(corpus, outputs)[name]


def reported(name, rows, outputs, out, **options):
    cplcore.score(outputs, rows, metrics=[name], resamples=100, out=out, **options)
    return scores_in(out)["systems"]["output"][name]["score"]


# ---- placeholders ----

PLACEHOLDERS = [
    *("{name}", "{0}", "{}", "{0:.2f}", "{user.name}", "{count, number}", "{{ name }}", "${x}", "%{count}"),
    *("%s", "%1$s", "%(name)s", "%.2f", "%02d", "%@", "<b>", "</b>", "<br/>", '<a href="x?a=1&amp;b">', "<0>"),
    *("&amp;", "&#39;", "&#x27;", "https://example.org/a_b?c=1&d=2#e", "www.example.org/"),
]
PLAIN = ["50% off", "100%ig", "a < b and c > d", "R&D", "Tom & Jerry; ", "$5", "{ not one }", "<3", "5 % sind", "100%%"]


@pytest.mark.parametrize("frame", ["{}", "See {}.", "({})", "Sieh „{}“, bitte", "请看{}。", "{}!"])
def test_each_kind_of_placeholder_is_found_whole(frame):
    for placeholder in PLACEHOLDERS:
        assert placeholders(frame.format(placeholder)) == {placeholder: 1}
    assert not [text for text in PLAIN if placeholders(frame.format(text))]


@given(st.lists(st.sampled_from(PLACEHOLDERS), max_size=4), st.sampled_from(PLACEHOLDERS), st.integers())
def test_only_the_same_placeholders_pass_in_any_order(kept, extra, seed):
    shuffled = random.Random(seed).sample(kept, len(kept))
    source, output = " one ".join(["Go", *kept, "now"]), " zwei ".join(["Geh", *shuffled])
    outputs = [output, f"{output} {extra}", " ".join(shuffled[1:])]
    assert candidate_scores("placeholders", [source] * 3, outputs) == [1, 0, not kept]


def test_eval_reports_the_share_that_pass_without_references(tmp_path):
    sources, outputs = ["Hi {name}", "<b>Yes</b>", "No", "%s or %s"], ["Hallo {Name}", "<b>Ja</b>", "Nein", "%s"]
    assert reported("placeholders", sources, outputs, tmp_path) == 50
    assert scores_in(tmp_path)["counts"]["output"]["placeholders: missed"] == 2


@pytest.mark.parametrize("split_sentences", [False, True])
def test_translate_names_the_lines_that_lost_one(cpl, tiny, tmp_path, monkeypatch, split_sentences):
    def dropping_braces(generator, wave, *_):
        return [Translation(sentence.src.replace("{", ""), False) for sentence, _ in wave]

    monkeypatch.setattr(Generator, "translate_wave", dropping_braces)
    data = write_text(tmp_path / "in.en", ["Hello {name}.", "", "It is <b>here</b>.", "", "You have {0} left."])
    printed = cpl("translate", model=tiny(), data=data, **EN_DE, split_sentences=split_sentences, out=tmp_path / "out")
    assert "is missing in these output lines: 1, 5\n" in printed.err


# ---- terms ----

TERMS = [
    ["English", "German", "Japanese", "Note"],
    ["tire; tyre", "Reifen", "タイヤ", "of a bike"],
    ["flat tire", "Platten", "パンク", ""],
    ["wheel", "Rad", "", ""],
    ["wheel", "Laufrad", "", "a second translation"],
    ["car", "Wagen|Auto", "車", ""],
    ["e-bike", "E-Bike", "", ""],
    ["gear shift", "Gangschaltung", "", ""],
    ["C++", "C++", "", ""],
    ["IT", "EDV", "", ""],
    ["", "Sattel", "", "no source"],
]


@pytest.fixture
def termbase(tmp_path):
    return write_text(tmp_path / "terms.tsv", ["\t".join(row) for row in TERMS])


@pytest.mark.parametrize(
    ("source", "output", "score"),
    [
        ("The tyres are new.", "Die REIFEN sind neu.", 1),
        ("Two wheels and a tire.", "Zwei Räder und ein Gummi.", 0.5),
        ("A wheel, a wheel, a car.", "Ein Laufrad.", 0.5),
        ("I have a flat tire.", "Ich habe einen flachen Reifen.", 0),
        ("I have a flat tire.", "Ich habe einen Platten.", 1),
        ("The card is on the carpet.", "Nichts.", 1),
        ("The car's e bike.", "Das E-Bike des Wagens.", 1),
        ("A car.", "Ein Automat.", 0),
        ("Give it to me.", "Gib es mir.", 1),
        ("Give it to IT.", "Gib es ihm.", 0),
        ("Write C++ and C.", "Schreib C.", 0),
        ("Wheels.", unicodedata.normalize("NFD", "Räder."), 1),
    ],
)
def test_terms_match_whole_words_in_any_inflection(termbase, source, output, score):
    assert candidate_scores("terms", [source], [output], termbase=termbase, **EN_DE) == [score]


def test_a_mix_takes_each_directions_columns_and_needs_no_spaces(termbase, tmp_path):
    rows = [{"src": "車のタイヤがパンクした。", "lp": "ja-en"}, {"src": "A tire.", "lp": "en-ja"}]
    outputs = ["The cars have a flat tire.", "そのタイヤです。"]
    assert candidate_scores("terms", rows, outputs, termbase=termbase) == [1, 1]
    assert candidate_scores("terms", rows, ["The car broke.", "ゴム"], termbase=termbase) == [1 / 3, 0]
    with pytest.raises(cplcore.UserError, match="no terms in columns named en and fr"):
        candidate_scores("terms", [*rows, {"src": "A tire.", "lp": "en-fr"}], ["", "", ""], termbase=termbase)


def test_the_report_pools_the_terms_of_all_sentences(termbase, tmp_path):
    sources, outputs = ["A tire, a wheel and a car.", "Nothing.", "A car."], ["Ein Reifen.", "Nichts.", "Ein Auto."]
    assert reported("terms", sources, outputs, tmp_path / "out", termbase=termbase, **EN_DE) == 50


def test_a_termbase_as_a_spreadsheet_saves_it(termbase, tmp_path):
    expected = read_termbase(termbase, Direction("en", "de")).signature
    lines = ["Our terms;;;", *(";".join(f'"{cell}"' for cell in row) for row in TERMS), ";;;"]
    (tmp_path / "excel.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "unicode.txt").write_bytes(termbase.read_text().encode("utf-16"))
    write_workbook(tmp_path / "terms.xlsx", Terms=[["en-US", "de_DE", "ja", "Note"], *TERMS[1:]])
    for name in ("excel.csv", "unicode.txt", "terms.xlsx"):
        assert read_termbase(tmp_path / name, Direction("en", "de")).signature == expected, name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"source,target\ntire,Reifen\n", "a column for each language"),
        (b"tire,Reifen\nwheel,Rad\n", "a column for each language"),
        (b"en,de\nwheels,R\xe4der\n", r"terms.csv:2: not UTF-8 text; save it as UTF-8$"),
        (None, "no such file"),
    ],
)
def test_a_termbase_that_cannot_be_read_says_why(tmp_path, content, message):
    if content:
        (tmp_path / "terms.csv").write_bytes(content)
    with pytest.raises(cplcore.UserError, match=message):
        candidate_scores("terms", ["A tire."], [""], termbase=tmp_path / "terms.csv", **EN_DE)


def test_a_prompt_file_shows_the_terms_and_the_metric_takes_the_models_termbase(tiny, termbase, tmp_path):
    wording = write_text(tmp_path / "prompt.toml", ['sent = "Terms: {terms}\\n{src}"'])
    model = cplcore.Model(tiny(), prompt_file=wording, termbase=termbase, **EN_DE)
    sampled = cplcore.sample(model, ["Wheels of a {car}.", "Hello."], metric="terms", max_new_tokens=2)
    prompts = ["Terms: wheel = Rad / Laufrad; car = Wagen / Auto\nWheels of a {car}.", "Terms: \nHello."]
    assert [sentence.prompts["sent"] for sentence in sampled] == prompts
    assert [sentence.candidates[0].score for sentence in sampled] == [0, 1]
    with pytest.raises(cplcore.UserError, match="give it with --termbase"):
        cplcore.translate(cplcore.Model(tiny(), prompt_file=wording, **EN_DE), ["Hello."])


def test_rounds_know_their_termbase_by_its_contents(cpl, tiny, termbase, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"src": "A tire.", "ref": "Ein Reifen."}])
    systems = [write_text(tmp_path / name, [text]) for name, text in {"a": "Ein Reifen.", "b": "Ein Gummi."}.items()]
    job = {"model": tiny(), "data": data, "valid_corpus": data, "samples": 0, "add_outputs": systems, "rounds": 1}
    job |= EN_DE | {"metric": "terms", "valid_metric": "terms", "max_new_tokens": 2, "out": tmp_path / "out"}
    cpl("rounds", **job, termbase=termbase)
    moved = termbase.rename(tmp_path / "moved.tsv")
    cpl("rounds", **job, termbase=moved)
    write_text(moved, ["en\tde", "tire\tGummi"])
    assert "holds a run with other contents" in cpl.fails("rounds", **job, termbase=moved)


# ---- ter ----

OUTPUTS = [
    " ".join(row["ref"].split()[number % 3 :][:: -1 if number % 5 == 0 else 1]) for number, row in enumerate(ROWS)
]


def test_ter_is_sacrebleus_and_ranks_the_right_way(tmp_path):
    references = [row["ref"] for row in ROWS]
    expected = sacrebleu.corpus_ter(OUTPUTS, [references]).score
    assert reported("ter", ROWS, OUTPUTS, tmp_path, tgt_lang="fr") == pytest.approx(expected, abs=1e-3)
    turned = [
        1 - sacrebleu.sentence_ter(text, [ref]).score / 100 for text, ref in zip(OUTPUTS, references, strict=True)
    ]
    assert candidate_scores("ter", ROWS, OUTPUTS, tgt_lang="fr") == pytest.approx(turned) and max(turned) == 1


def test_ter_splits_chinese_and_refuses_thai():
    rows = [{"src": "", "ref": "我有一辆车"}]
    assert candidate_scores("ter", rows, ["我有两辆车"], tgt_lang="zh") == [0.8]
    with pytest.raises(cplcore.UserError, match="cannot split th"):
        candidate_scores("ter", rows, [""], tgt_lang="th")


# ---- Sums ----


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("chrf++", []),
        ("comet-mean", []),
        ("chrf+ter", [(1, "chrf"), (1, "ter")]),
        ("chrf+++0.2*chrf++", [(1, "chrf++"), (0.2, "chrf++")]),
        (" .5 * comet-mean + -1e-2*my.rules:f ", [(0.5, "comet-mean"), (-0.01, "my.rules:f")]),
        ("2*bleu", [(2, "bleu")]),
    ],
)
def test_reading_a_sum(name, parts):
    assert weighted_parts(name) == parts


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "cannot read the metric") for name in ("chrf+", "+chrf", "chrf*0.2", "bleu++chrf", "x*chrf")),
        ("chrf+0.2*placeholder", "did you mean 'placeholders'"),
        ("chrf+coherence", "cannot rank single candidates"),
        ("chrf+terms", "needs --termbase"),
    ],
)
def test_a_sum_that_is_wrong(name, message):
    with pytest.raises(cplcore.UserError, match=message):
        candidate_scores(name, ROWS, OUTPUTS, **EN_DE)


def test_a_file_whose_path_has_a_plus_is_no_sum(tmp_path):
    path = write_text(tmp_path / "c++.py", ["def one(sources, *_): return [1] * len(sources)"])
    assert candidate_scores(f"{path}:one", ROWS[:1], [""]) == [1]


def test_a_sum_turns_ter_and_reports_its_mean(tmp_path):
    name, rows = "chrf+0.5*ter+0.2*placeholders", [*ROWS[:3], {"doc": "x", "src": "Hi {0}", "ref": "Salut {0}"}]
    outputs = [*OUTPUTS[:3], "Salut"]
    expected = [
        sacrebleu.sentence_chrf(text, [row["ref"]]).score / 100
        + 0.5 * (1 - sacrebleu.sentence_ter(text, [row["ref"]]).score / 100)
        + 0.2 * (text != "Salut")
        for text, row in zip(outputs, rows, strict=True)
    ]
    assert candidate_scores(name, rows, outputs, tgt_lang="fr") == pytest.approx(expected)
    assert reported(name, rows, outputs, tmp_path, tgt_lang="fr") == pytest.approx(25 * sum(expected), abs=1e-3)


def test_stored_scores_of_a_sum_serve_until_its_termbase_changes(cpl, tiny, termbase, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"src": "A tire.", "ref": "Ein Reifen."}])
    systems = [write_text(tmp_path / name, [text]) for name, text in {"a": "Ein Reifen.", "b": "Ein Gummi."}.items()]
    options = {"metric": "0.1*chrf+terms", "termbase": termbase, "out": tmp_path / "out"}
    cpl("sample", model=tiny(), data=data, **EN_DE, samples=0, add_outputs=systems, **options)
    assert read_jsonl(tmp_path / "out/pairs.jsonl")[0]["chosen"] == "Ein Reifen."
    again = {"candidates": tmp_path / "out/candidates.jsonl"} | options
    assert "computing them" not in cpl("sample", **again).err
    write_text(termbase, ["en\tde", "tire\tGummi"])
    assert "computing them" in cpl("sample", **again).err
    assert read_jsonl(tmp_path / "out/pairs.jsonl")[0]["chosen"] == "Ein Gummi."


# ---- A row's other columns ----

WITHIN_LIMIT = """
def fits(sources, outputs, references, columns):
    return [len(text) <= int(row["limit"]) for text, row in zip(outputs, columns)]
fits.needs_columns, fits.needs_reference = True, False
"""


def test_a_function_gets_its_rows_columns_and_equal_texts_keep_their_own_scores(tiny, tmp_path):
    name = f"{write_text(tmp_path / 'rule.py', [WITHIN_LIMIT])}:fits"
    rows = [{"doc": "a", "src": "Save", "limit": limit} for limit in (4, 20)]
    assert reported(name, rows, ["Speichern"] * 2, tmp_path / "eval") == 50
    model, systems = cplcore.Model(tiny(), **EN_DE), {"long": ["Speichern"], "short": ["OK"]}
    for row, scores in zip(rows, ([0, 1], [1, 1]), strict=True):  # the second call finds the first one's journal
        sampled = cplcore.sample(model, [row], metric=name, samples=0, add_outputs=systems, out=tmp_path / "out")
        assert [candidate.score for sentence in sampled for candidate in sentence.candidates] == scores
    with pytest.raises(cplcore.UserError, match="reads the corpus's columns"):
        cplcore.select(sampled, metric=f"chrf+{name}")
