"""Training on post-edits: in every form of a corpus, they give the run that the same pairs would give."""

import csv
import json
import unicodedata

import pytest

import cplcore
from tests.corpus.corpus_files import write_parquet, write_workbook
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.evaluation import ctx_prompt, sent_prompt
from tests.support.oracle import Oracle
from tests.support.translators import LANGUAGES

# Model-written: document, source, machine translation, post-edit.
ROWS = [
    ("a", "The shop is open.", "La boutique est ouvert.", "La boutique est ouverte."),
    ("a", "It closes at six.", "Elle ferme à six heures.", unicodedata.normalize("NFD", "Elle ferme à six heures. ")),
    ("a", "Come early, please.", "Venez tôt, s'il vous plaît.", ""),
    ("a", "Yes?", "Oui ?", "Oui\u00a0?"),
    ("b", "Thanks.", "", "Merci."),
    ("b", "See you.", "Voir vous.", 'À bientôt, "ami".'),
]
EDITED = [0, 3, 5]


def as_dicts(names):
    return [dict(zip(names, row, strict=True)) for row in ROWS]


def write_table(path, names, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([names, *ROWS])
    return path


@pytest.fixture(scope="module")
def expected_loss(tiny):
    pairs = []
    for number in EDITED:
        doc, src, rejected, chosen = ROWS[number]
        context = [row[1] for row in ROWS[:number] if row[0] == doc]
        for kind, prompt in {"sent": sent_prompt(src), "ctx": ctx_prompt(src, context)}.items():
            pairs.append({"kind": kind, "chosen": chosen, "rejected": rejected})
            pairs[-1] |= {"chosen_prompt": prompt, "rejected_prompt": prompt}
    return Oracle(tiny()).step_loss(pairs).item()


def with_reference(path):
    rows = [row | {"ref": "Autre."} for row in as_dicts(["doc", "src", "mt", "pe"])]
    del rows[2]["pe"]
    return write_jsonl(path / "a.jsonl", rows)


FORMS = {
    "csv": lambda path: write_table(path / "a.csv", ["doc", "source", "mt", "post-edit"]),
    "excel's csv": lambda path: write_table(
        path / "a.csv", ["Doc ID", "Source", "MT", "PE"], "utf-8-sig", delimiter=";"
    ),
    "unicode text": lambda path: write_table(path / "a.txt", ["doc", "src", "mt", "pe"], "utf-16", delimiter="\t"),
    "a language's column": lambda path: write_table(path / "a.csv", ["doc", "en", "mt", "Post Edit"]),
    "xlsx": lambda path: write_workbook(path / "a.xlsx", Edits=[["doc", "src", "Machine translation", "pe"], *ROWS]),
    "jsonl": lambda path: write_jsonl(path / "a.jsonl", as_dicts(["doc", "source", "mt", "post_edit"])),
    "rejected and chosen": lambda path: write_jsonl(path / "a.jsonl", as_dicts(["doc", "src", "rejected", "chosen"])),
    "parquet": lambda path: write_parquet(path / "a.parquet", as_dicts(["doc", "src", "mt", "pe"])),
    "beside a reference": with_reference,
    "in memory": lambda path: as_dicts(["doc", "src", "mt", "pe"]),
    "a corpus": lambda path: cplcore.read_corpus(as_dicts(["doc", "Text", "mt", "Final"]), columns="Text,Final"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_edited_row_is_a_pair_under_both_conditions(tiny, tmp_path, expected_loss, form):
    data = FORMS[form](tmp_path) or next(tmp_path.iterdir())
    (line,) = cplcore.train(cplcore.Model(tiny(), **LANGUAGES), data, objective="cpo", max_steps=1)
    assert (line["sent/pairs"], line["ctx/pairs"]) == (3, 3)
    assert line["loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_the_command_counts_the_other_rows_and_the_adapter_records_the_prompts(cpl, tiny, tmp_path):
    data, out = write_table(tmp_path / "a.csv", ["doc", "en", "mt", "pe"]), tmp_path / "out"
    options = {"objective": "cpo", "model": tiny(), "data": data, "valid_data": data, "prompts": "alpaca"}
    printed = cpl("train", **options, **LANGUAGES, condition="sent", max_steps=1, out=out).err
    assert "3 rows were edited; rows that serve only as context: 2 unedited, 1 without a source or a machine" in printed
    assert read_jsonl(out / "metrics.jsonl")[0]["valid/pairs"] == 3
    prompting = cplcore.Model(tiny(), out / "adapter").prompting
    assert (prompting.prompts, prompting.src_lang, prompting.tgt_lang) == ("alpaca", "en", "fr")


def test_mt_is_not_maltese_and_a_split_keeps_the_machine_translations(cpl, tiny, tmp_path):
    data = write_table(tmp_path / "a.csv", ["doc", "en", "mt", "pe"])
    cpl("corpus", data, src_lang="en", sft_sentences=0, preference_docs=2, test_docs=0, out=tmp_path / "split")
    model = cplcore.Model(tiny(), **LANGUAGES)
    (line,) = cplcore.train(model, tmp_path / "split/preference.jsonl", objective="cpo", max_steps=1)
    assert line["pairs"] == 6
    maltese = cplcore.read_corpus([{"en": "Yes.", "mt": "Iva."}], src_lang="en")
    assert (maltese[0].ref, maltese[0].tgt_lang) == ("Iva.", "mt")


def test_the_context_holds_what_the_editor_left(tiny, tmp_path, monkeypatch):
    model, seen = cplcore.Model(tiny(), **LANGUAGES, target_before=2), []
    encode = model.tokenizer.encode_prompts
    monkeypatch.setattr(model.tokenizer, "encode_prompts", lambda prompts: seen.extend(prompts) or encode(prompts))
    cplcore.train(model, as_dicts(["doc", "src", "mt", "pe"]), objective="cpo", condition="ctx", max_steps=1)
    assert f"[French]:{ROWS[1][3].strip()}\n{ROWS[2][2]}\n" in seen[1]


def test_pairs_with_a_prompt_are_no_post_edits_whatever_their_source_says(tiny):
    rows = [{"prompt": "Say yes.", "chosen": "Oui.", "rejected": "Non.", "source": "our own chats"}]
    (line,) = cplcore.train(cplcore.Model(tiny()), rows, objective="cpo", max_steps=1)
    pair = {"kind": "sent", "chosen_prompt": "Say yes.", "rejected_prompt": "Say yes."} | rows[0]
    assert line["loss"] == pytest.approx(Oracle(tiny()).step_loss([pair]).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("source,target,post-edit\nHi.,Salut.,Bonjour.", {}, "needs the columns mt and post-edit"),
        ("source,mt\nHi.,Salut.", {}, "needs the columns mt and post-edit"),
        ("source,mt,pe\nHi.,Salut.,Salut.", {}, "no row was edited (1 unedited)"),
        ("source,mt,pe,post-edit\nHi.,Salut.,Oui.,Non.", {}, "a.csv:1: both 'pe' and 'post-edit' fit"),
        ("source,prompt,rejected,chosen\nOur chats.,Say hi.,Non.,Salut.", {}, "must be JSON or Parquet"),
        ("source,mt,pe\nHi.,Salut.,Bonjour.", {"both_directions": True}, "which have no reverse"),
        ("source,mt,pe\nHi.,Salut.,Bonjour.", {"weight_sent": 0}, "leave out all its pairs"),
        (json.dumps({"src": "Hi.", "mt": ["Salut."], "pe": "Oui."}), {}, "a.csv:1: 'mt' must be text"),
    ],
)
def test_what_is_refused(cpl, tiny, tmp_path, text, options, message):
    data = tmp_path / ("a.jsonl" if text.startswith("{") else "a.csv")
    data.write_text(text)
    printed = cpl.fails("train", objective="cpo", model=tiny(), data=data, **LANGUAGES, **options, out=tmp_path / "out")
    assert message.replace("a.csv", data.name) in printed
