"""--split-sentences gives what the same sentences give, one by one, in their document."""

import pytest

from cplcore import Model, Translator, translate
from tests.support.commands import write_jsonl

SENTENCES = ["The Ferry", "The ferry left at dawn, and the doctor was not on it.", "She stayed.", "It rained."]
TEXT = "The Ferry\n\nThe ferry left at dawn, and the doctor was\nnot on it. She stayed.\n\n\n- It rained.\n"

LAYOUT = "{}\n\n{} {}\n\n\n- {}\n"

OPTIONS = {"src_lang": "en", "tgt_lang": "fr", "max_new_tokens": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def translator(tiny):
    return Translator(tiny(), **OPTIONS)


def test_a_file_is_one_document_up_to_a_mark(cpl, tiny, translator, tmp_path):
    first, second = translator.translate_documents([SENTENCES, ["It rained."]])
    assert all(first) and second != first[-1:]  # so the context shows
    (tmp_path / "book.txt").write_text(f"{TEXT}<d>\nIt rained.")
    cpl("translate", model=tiny(), **OPTIONS, data=tmp_path / "book.txt", split_sentences=True, out=tmp_path / "out")
    assert (tmp_path / "out").read_text() == (LAYOUT + "<d>\n{}\n").format(*first, *second)


def test_texts_in_python(tiny, translator):
    expected, model = [LAYOUT.format(*translator.translate(SENTENCES))], Model(tiny(), src_lang="en", tgt_lang="fr")
    assert translator.translate([TEXT], split_sentences=True) == expected
    assert translator.translate(["", "* * *"], split_sentences=True) == ["", "* * *"]
    assert translate(model, [TEXT], split_sentences=True, max_new_tokens=6) == expected
    assert translate(model, ["* * *"], split_sentences=True) == ["* * *"]


def test_rows_keep_their_lines_and_their_directions(cpl, tiny, translator, tmp_path):
    rows = [{"src": "She stayed.\n\nIt rained.", "tgt_lang": "fr"}, {"src": "She stayed. It rained.", "tgt_lang": "zh"}]
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"src_lang": "en"} for row in rows])
    cpl("translate", model=tiny(), max_new_tokens=6, data=data, split_sentences=True, out=tmp_path / "out")
    chinese = Translator(tiny(), **OPTIONS | {"tgt_lang": "zh"}).translate(SENTENCES[2:])
    assert (tmp_path / "out").read_text() == f"{' '.join(translator.translate(SENTENCES[2:]))}\n{''.join(chinese)}\n"
