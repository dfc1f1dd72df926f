"""Whatever changes a result decides whether work is resumed or reused."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from cplcore.metrics.loading import metric_version
from cplcore.preference.records import CandidateSet
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.library import interrupted
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(model, name):
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {name: 2 * tensors[name]}, model / "model.safetensors")


def edit_template(model):
    path = model / "chat_template.jinja"
    path.write_text("Be brief. " + path.read_text())


CHANGES = {
    "nothing": lambda model: None,
    "the template": edit_template,
    "rope_theta": lambda model: edit_json(model / "config.json", rope_theta=7.0),
    "the norms' epsilon": lambda model: edit_json(model / "config.json", rms_norm_eps=0.1),
    "the stop ids": lambda model: edit_json(model / "generation_config.json", eos_token_id=[5]),
    "the head": lambda model: edit_weights(model, "lm_head.weight"),
    "a bias": lambda model: edit_weights(model, "model.layers.1.self_attn.v_proj.bias"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_never_mixed_with_the_old_one(cpl, tiny, tmp_path, change):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    common = {"model": model, "data": write_jsonl(tmp_path / "corpus.jsonl", read_jsonl(DEMO["sft"])[:4]), **LANGUAGES}
    jobs = {
        "translate": common | {"max_new_tokens": 2, "out": tmp_path / "out.txt"},
        "train": common | {"objective": "sft", "max_steps": 2, "batch_size": 2, "out": tmp_path / "run"},
    }
    for command, options in jobs.items():
        with interrupted(command):
            assert cpl._run([command], options)[0] > 128
    CHANGES[change](model)
    assert ("were already done" in cpl("translate", **jobs["translate"]).err) == (change == "nothing")
    if change == "nothing":
        assert "resuming" in cpl("train", **jobs["train"]).err
    else:
        assert "holds a run with other contents" in cpl.fails("train", **jobs["train"])


def test_a_stage_that_writes_no_prompts_changes_no_record_of_them(cpl, tiny, tmp_path):
    short = {"model": tiny(), "max_steps": 1, "batch_size": 2}
    cpl("train", objective="sft", data=DEMO["sft"], prompts="alpaca", **LANGUAGES, **short, out=tmp_path / "sft")
    pairs, adapter = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(1)), tmp_path / "sft/adapter"
    changes = {"preset": "released", "context_tokens": 3}
    cpl("train", objective="cpl", data=pairs, adapter=adapter, **changes, **short, out=tmp_path / "cpl")
    assert (tmp_path / "cpl/adapter/cpl.json").read_text() == (adapter / "cpl.json").read_text()


def test_a_source_alone_gives_pairs_and_an_edited_metric_scores_them_again(cpl, tiny, tmp_path):
    def write_metric(sign):
        code = f"def score(_, outputs, __):\n    return [0.5 {sign} len(text) / 999 for text in outputs]\n"
        (tmp_path / "mine.py").write_text(code + "score.needs_reference = False\n")

    def longer_wins():
        return {len(pair["chosen"]) > len(pair["rejected"]) for pair in read_jsonl(tmp_path / "out/pairs.jsonl")}

    (source := tmp_path / "book.en").write_text("The lamp is on.\nIt is bright.\n")
    selecting = {"metric": f"{tmp_path}/mine.py:score", "min_words": 0, "min_margin": 1e-4, "out": tmp_path / "out"}
    write_metric("+")
    cpl("sample", model=tiny(terse=True), data=source, samples=4, **LANGUAGES, **selecting)
    assert longer_wins() == {True}
    write_metric("-")
    selecting["candidates"] = tmp_path / "out/candidates.jsonl"
    cpl("sample", **selecting)
    assert longer_wins() == {False}
    assert "needs references" in cpl.fails("sample", **selecting | {"metric": "chrf"})


@pytest.mark.parametrize("named", ["comet", "comet/checkpoints/model.ckpt"])
def test_stored_scores_are_not_taken_for_those_of_an_edited_local_model(tmp_path, named):
    (tmp_path / "comet/checkpoints").mkdir(parents=True)
    (tmp_path / "comet/checkpoints/model.ckpt").write_bytes(b"weights")

    def version(transformation):
        (tmp_path / "comet/hparams.yaml").write_text(f"layer_transformation: {transformation}")
        return metric_version("comet", {"model": str(tmp_path / named)})

    candidate = {"condition": "sent", "text": "un", "score": 0.5, "scores": {"comet": 0.5}}
    row = {"doc": "", "index": 0, "src": "one", "ref": "un", "prompts": {"sent": "?"}, "candidates": [candidate]}
    stored = CandidateSet(**row, scored_with={"comet": version("sparsemax")})
    assert stored.has_scores("comet", version("sparsemax")) and not stored.has_scores("comet", version("softmax"))
