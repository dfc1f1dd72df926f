"""CSV and TSV files: headers, quoting and News Commentary."""

import json

import pytest

from tests.support.commands import shared


@pytest.mark.parametrize(("quoted", "first"), [(True, "Stop, now"), (False, '"Stop, now"')])
def test_an_option_settles_the_quote_marks(print_corpus, quoted, first):
    for file in (["quotes-short.tsv"], ["quotes-long.tsv"], ["n.en-de.tsv", '"Stop, now"\t"Halt"\n']):
        rows, log = print_corpus(*file, quoted=quoted)
        assert rows[0][0] == first and "quote marks" not in log


def test_quote_marks_with_one_reading_get_no_warning(print_corpus):
    assert "quote marks" not in print_corpus("t.tsv", 'src\tref\n"Stop," she said.\tA\n"a"\tB\n')[1]
    for text in ('"Stop, now"\tHalt\n', 'Stop\t"Halt\njetzt"\n'):
        assert "give --quoted" in print_corpus("n.en-de.tsv", text)[1]


def test_a_header_outranks_the_files_name(read):
    assert read({"n.de-en.tsv": "en\tde\na\tA\n"}, tgt_lang=None) == [(None, "a", "A")]


def test_a_rare_extra_tab_in_news_commentary_empties_only_its_row(cpl, tmp_path):
    (path := tmp_path / "n.de-en.tsv").write_text("A\ta\n" * 100 + "B\tb\tb\nC\tc\n")
    printed = cpl("corpus", path, src_lang="en")
    assert "tsv:101: a tab inside a text" in printed.err
    assert printed.out.splitlines()[100:] == [
        '{"doc": null, "src": "", "ref": ""}',
        '{"doc": null, "src": "c", "ref": "C"}',
    ]


def test_both_directions_of_the_wmt24_chats(cpl):
    path = shared("wmt24-chat/valid.en-de.csv")
    counts = [json.loads(cpl("corpus", path, src_lang=source, stats=True).out)["segments"] for source in ("en", "de")]
    assert counts[0] == path.read_text().count("\nen,de,") and sum(counts) == 2569
