"""No command replaces, moves or deletes a file that it did not write."""

import shutil

import pytest

from cplcore.runtime.run_folder import EVAL_FILES, REPORT_FILES, TRAINING_OUTPUTS, lock_folder
from tests.support.commands import read_jsonl, write_jsonl, write_two_candidates
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
LOOSE = {"min_words": 0, "min_score": -1, "max_margin": 1}


COMMANDS = ["corpus", "train", "sample", "select", "rescore", "eval", "score", "export", "run"]


@pytest.fixture
def commands(tiny, tmp_path):
    """Each command's words and options, with the names that it writes."""
    hyp, corpus = tmp_path / "hyp.txt", write_jsonl(tmp_path / "corpus.jsonl", read_jsonl(DEMO["test"])[:2])
    hyp.write_text("un\ndeux\n")
    model = {"model": tiny(), "data": corpus, "max_new_tokens": 2, **LANGUAGES}
    candidates, pairs = write_two_candidates(tmp_path / "c.jsonl"), write_jsonl(tmp_path / "p.jsonl", example_pairs(1))
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'[stages.score]\ncommand = "eval"\nhyp = "{hyp}"\nref = "{hyp}"\ntgt_lang = "fr"\n')
    split = {"sft_sentences": 1, "preference_docs": 0, "test_docs": 0}
    both = ["candidates.jsonl", "pairs.jsonl"]
    return {
        "corpus": (["corpus", corpus], split, ["sft.jsonl", "test.jsonl"]),
        "train": (["train"], {"objective": "cpl", "model": tiny(), "data": pairs, "max_steps": 1}, TRAINING_OUTPUTS),
        "sample": (["sample"], model | {"metric": "chrf"}, both),
        "select": (["sample"], {"candidates": candidates, **LOOSE}, ["pairs.jsonl"]),
        "rescore": (["sample"], {"candidates": candidates, "metric": "chrf", "tgt_lang": "fr", **LOOSE}, both),
        "eval": (["eval"], model | {"rerank": "prob"}, [*EVAL_FILES, "sent.txt", "prob.txt"]),
        "score": (["eval"], {"hyp": hyp, "ref": hyp, "tgt_lang": "fr"}, EVAL_FILES),
        "export": (["export"], {"model": tiny()}, ["README.md", "config.json"]),
        "run": (["run", recipe], {}, [*REPORT_FILES, "score/table.csv"]),
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_file_under_an_outputs_name_is_refused_before_any_work(cpl, commands, tmp_path, monkeypatch, command):
    monkeypatch.setattr("cplcore.model.checkpoint.Checkpoint.load_into", pytest.fail)
    words, options, names = commands[command]
    for number, name in enumerate(names if command == "run" else [*names, "run.json"]):
        (path := tmp_path / str(number) / name).parent.mkdir(parents=True)
        path.write_text("{}\n")
        assert path.name in cpl.fails(*words, **options, out=tmp_path / str(number))
        assert path.read_text() == "{}\n"


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("sample", "export")])
def test_a_command_runs_twice_beside_a_users_other_files(cpl, commands, tmp_path, command):
    words, options, _ = commands[command]
    for _ in range(2):
        cpl(*words, **options, out=tmp_path)
    assert (tmp_path / "hyp.txt").read_text() == "un\ndeux\n"


@pytest.mark.parametrize(
    ("command", "name"), [("select", "pairs.jsonl"), ("score", "table.tex"), ("corpus", "sft.jsonl")]
)
def test_an_edited_output_is_the_users(cpl, commands, tmp_path, command, name):
    words, options, _ = commands[command]
    cpl(*words, **options, out=tmp_path / "out")
    (tmp_path / "out" / name).write_text("mine\n")
    assert "has been changed since" in cpl.fails(*words, **options, out=tmp_path / "out")
    (tmp_path / "out" / name).unlink()
    cpl(*words, **options, out=tmp_path / "out")


def test_an_earlier_output_that_is_now_an_input_is_not_replaced(cpl, commands, tmp_path):
    words, options, _ = commands["score"]
    cpl(*words, **options, out=tmp_path)
    (link := tmp_path / "link.txt").symlink_to(tmp_path / "table.md")
    assert "which is read for --hyp" in cpl.fails(*words, **options | {"hyp": link, "ref": link}, out=tmp_path)


def test_candidates_are_scored_in_place_only_where_we_wrote_them(cpl, commands, tmp_path):
    words, options, _ = commands["rescore"]
    users_file = write_two_candidates(tmp_path / "candidates.jsonl")
    cpl(*words, **LOOSE, candidates=users_file, out=tmp_path)
    assert "which is read for --candidates" in cpl.fails(*words, **options | {"candidates": users_file}, out=tmp_path)
    cpl(*words, **options, out=tmp_path / "out")
    ours = tmp_path / "out/candidates.jsonl"
    write_jsonl(ours, [row | {"note": "mine"} for row in read_jsonl(ours)])
    cpl(*words, **options | {"candidates": ours, "metric": "bleu"}, out=tmp_path / "out")
    (row,) = read_jsonl(ours)
    assert row["note"] == "mine" and row["candidates"][0]["scores"].keys() == {"chrf", "bleu"}


def test_a_file_that_appears_during_the_work_is_not_replaced(cpl, commands, tmp_path, monkeypatch):
    words, options, _ = commands["score"]
    monkeypatch.setattr(
        "cplcore.evaluation.report.Report._render_page", lambda *_: str((tmp_path / "table.md").write_text("mine"))
    )
    assert "table.md, which was not written by CPL" in cpl.fails(*words, **options, out=tmp_path)
    assert (tmp_path / "table.md").read_text() == "mine"


def test_translate_replaces_its_one_file_unless_that_is_read(cpl, commands, tiny, tmp_path):
    options = commands["sample"][1] | {"metric": None, "model": shutil.copytree(tiny(), tmp_path / "model")}
    (config := tmp_path / "options.toml").write_text("")
    for read in (options["data"], options["model"] / "config.json", config):
        assert "which is read for" in cpl.fails("translate", **options, config=config, out=read)
    cpl("translate", **options, out=tmp_path / "hyp.txt")
    assert (tmp_path / "hyp.txt").read_text() != "un\ndeux\n"


def test_notes_in_a_checkpoint_or_the_best_adapter_outlive_them(cpl, commands, tmp_path):
    words, options, _ = commands["train"]
    options |= {"max_steps": 4, "save_every": 1, "valid_every": 1, "valid_data": options["data"], "lr": 0.003}
    cpl(*words, **options, out=tmp_path)
    for folder in ("adapter", "checkpoints/step-00000004"):
        shutil.rmtree(tmp_path / folder)
    shutil.copytree(tmp_path / "checkpoints/step-00000003", tmp_path / "checkpoints/step-00000002")
    notes = [tmp_path / "best/notes.txt", tmp_path / "checkpoints/step-00000002/notes.txt"]
    for path in notes:
        path.write_text("mine")
    replaced = (tmp_path / "best").stat().st_ino
    cpl(*words, **options, out=tmp_path)
    assert (tmp_path / "best").stat().st_ino != replaced and list(notes[1].parent.iterdir()) == notes[1:]
    assert notes[0].read_text() == "mine"


def test_a_changed_stage_sets_only_our_files_aside(cpl, commands, tmp_path):
    words, _, _ = commands["run"]
    (notes := tmp_path / "out/score/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    cpl(*words, out=tmp_path / "out")
    assert not (tmp_path / "out/score.old1").exists()
    cpl(*words, set="score.resamples=100", out=tmp_path / "out")
    assert notes.read_text() == "mine" and (tmp_path / "out/score.old1/scores.json").exists()
    assert not (tmp_path / "out/score.old1/notes.txt").exists()


def test_a_stale_journal_goes_after_scoring_and_stays_after_selecting(cpl, commands, tmp_path):
    for command, stays in (("score", False), ("select", True)):
        (journal := tmp_path / command / ".journal" / f"{'0' * 16}.jsonl").parent.mkdir(parents=True)
        journal.write_text('["key", 1]\n')
        words, options, _ = commands[command]
        cpl(*words, **options, out=tmp_path / command)
        assert journal.exists() == stays


@pytest.mark.parametrize("command", ["corpus", "train", "select", "score", "run"])
def test_a_locked_folder_is_refused_and_a_command_frees_its_lock(cpl, commands, tmp_path, command):
    words, options, _ = commands[command]
    cpl(*words, **options, out=tmp_path / "out")
    lock = lock_folder(tmp_path / "out")
    assert "another run is still using" in cpl.fails(*words, **options, out=tmp_path / "out")
    lock.release()
