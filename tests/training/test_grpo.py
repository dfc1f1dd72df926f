"""Online training: its loss against float64, its samples, resuming, ranks, and what a user sees when it goes wrong."""

import json
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cplcore
from cpl_kernels._common.backends import Kernels
from cplcore.decoding.engine import Engine
from cplcore.decoding.scheduler import Decoded
from cplcore.method import group_advantages
from cplcore.model.checkpoint import Checkpoint
from cplcore.model.network import PackedPass
from cplcore.settings import TrainAndTranslateSettings
from cplcore.training.plan import make_plan, with_run_defaults
from cplcore.training.rollouts import Rollouts
from cplcore.training.run import build_trainer
from tests.support.commands import finish, read_jsonl, start, write_jsonl
from tests.support.decoding import LIKE_A_GPU, ROWS, RecordedGraph
from tests.support.library import interrupted
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_comet import predict, write_tiny_comet
from tests.support.training import assert_equal_to_rounding, assert_identical, assert_loss_and_gradients_match
from tests.support.translators import LANGUAGES, Seq2SeqOracle, write_adapter
from tests.support.triton_on_a_cpu import INTERPRETED

# A random model writes noise, which the guards must let through.
SMALL = {"objective": "grpo", "batch_size": 3, "samples": 4, "max_new_tokens": 8, "min_length_ratio": 0}
IN_PYTORCH = Kernels.all_on("torch")
REWARD = """
def vowels(sources, outputs, references):
    return [sum(map(text.count, "aeiou")) / 10 for text in outputs]
vowels.needs_reference = False
"""
exec(REWARD, NAMES := {})
vowels = NAMES["vowels"]


@pytest.fixture
def job(tiny, tmp_path):
    """A run of four steps under both conditions, on sources alone."""
    data = write_jsonl(tmp_path / "data.jsonl", [{"doc": row["doc"], "src": row["src"]} for row in ROWS])
    (tmp_path / "reward.py").write_text(REWARD)
    options = {"model": tiny(terse=True), "data": data, "metric": f"{tmp_path / 'reward.py'}:vowels", "lr": 0.003}
    return options | SMALL | LANGUAGES | {"device": "cpu", "out": tmp_path / "out"}


def test_advantages_by_hand():
    rewards, advantages = group_advantages([1.0, 4.0, 9.0, 2.0], [False, False, True, False])
    assert rewards == [1, 4, 1, 2]
    assert advantages == pytest.approx(np.array([-1, 2, -1, 0]) / (2**0.5 + 1e-4), rel=1e-12)
    assert group_advantages([0.5] * 3, [True, False, False])[1] == [0, 0, 0]


# ---- One step, against transformers and peft in float64 ----


def open_run(model, rows, metric, **options):
    settings = with_run_defaults(TrainAndTranslateSettings.checked(SMALL | options), model)
    rollouts = Rollouts(model, [cplcore.read_corpus(rows)], metric, settings)
    plan = make_plan(model, [], None, settings, rollouts)
    trainer = build_trainer(model, settings)
    rollouts.attach(trainer, plan)
    return trainer, rollouts, plan.groups


def assert_step_matches(model, trained, oracles, token_logprobs, kl):
    """Begin with the model's adapter, and take a step at the adapter `trained`. `oracles` are for those two."""
    seen = []

    def reward(sources, outputs, references):
        seen.extend(zip(sources, outputs, strict=True))
        return vowels(sources, outputs, references)

    options = {"kl": kl, "temperature": 0.8, "max_grad_norm": 1e9, "micro_batch_tokens": 150, "condition": "both"}
    trainer, rollouts, sentences = open_run(model, ROWS, reward, max_length_ratio=99, **options)
    other = cplcore.Model(model.checkpoint.name, trained, **LANGUAGES, device="cpu").training_network()
    for weight, value in zip(
        trainer.parallel.parameters, (w for n, w in other.named_parameters() if "lora" in n), strict=True
    ):
        weight.data.copy_(value)
    groups, line = rollouts(sentences[1:3], 1)
    metrics = trainer.finish(trainer.launch(trainer.prepare(groups), lr=0.0))

    costs, divergences, texts, all_rewards = [], [], iter(seen), []
    for group in groups:
        outputs = [next(texts)[1] for _ in group.completions]
        scores = np.array(vowels(None, outputs, None))
        has_ended = np.array([answer[-1] in model.tokenizer.stop_ids for _, answer in group.completions])
        rewards = np.where(has_ended & np.array(list(map(bool, outputs))), scores, scores.min())
        all_rewards += [rewards]
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        for completion, advantage in zip(group.completions, advantages, strict=True):
            before, now = (token_logprobs(oracle, *completion) for oracle in oracles)
            divergences.append((before.detach() - now).exp() - (before.detach() - now) - 1)
            costs.append(-advantage * now + kl * divergences[-1])
    assert Counter(example.kind for group in groups for example in group.examples) == {"sent": 8, "ctx": 8}
    assert 0 < line["cut_off"] < 1 and line["equal_rewards"] < 1
    assert line["reward"] == pytest.approx(np.mean(all_rewards))
    assert line["reward_std"] == pytest.approx(np.std(all_rewards, 1, ddof=1).mean())
    assert line["output_tokens"] == len(torch.cat(costs)) / 16
    assert not kl or metrics["kl"] == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-3)
    assert_loss_and_gradients_match(trainer, metrics, oracles[1], torch.cat(costs).mean(), 2e-4)


@pytest.mark.parametrize(
    ("kernels", "device", "kl"),
    [
        (IN_PYTORCH, "cpu", 0.0),
        (IN_PYTORCH, "cpu", 0.7),
        pytest.param(IN_PYTORCH._replace(lora="triton"), "cpu", 0.7, marks=INTERPRETED),  # it casts each adapter once
        pytest.param(Kernels.all_on("triton"), "cuda", 0.7, marks=pytest.mark.gpu),
    ],
)
def test_a_decoders_loss_and_gradients(tiny, tmp_path, kernels, device, kl):
    def token_logprobs(oracle, prompt, answer):
        logits = oracle.model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        return (logits / 0.8).log_softmax(-1)[range(len(answer)), answer.tolist()]

    folder = tiny(terse=True)
    adapters = [write_peft_adapter(folder, tmp_path / str(size), size) for size in (0.05, 0.08)]
    options = {"device": device, "dtype": "float32", "context_tokens": 4}
    model, oracles = (
        cplcore.Model(folder, adapters[0], **LANGUAGES | options),
        [Oracle(folder, a, torch.float64) for a in adapters],
    )
    model.kernels = kernels
    assert_step_matches(model, adapters[1], oracles, token_logprobs, kl)


def test_an_encoder_decoders_loss_and_gradients(translator, tmp_path):
    def token_logprobs(oracle, prompt, answer):
        # The prompt's tokens are a length, the source, and then the decoder's start.
        inputs = {"input_ids": torch.tensor([prompt[1:-1].tolist()])}
        logits = oracle.model(**inputs, decoder_input_ids=torch.tensor([[prompt[-1], *answer[:-1]]]).long()).logits[0]
        return (logits / 0.8).log_softmax(-1)[range(len(answer)), answer.tolist()]

    folder = translator("t5")
    adapters = [write_adapter(folder, "t5", tmp_path / name) for name in ("start", "trained")]
    path = adapters[1] / "adapter_model.safetensors"
    save_file({name: 1.3 * tensor for name, tensor in load_file(path).items()}, path)
    model = cplcore.Model(folder, adapters[0], **LANGUAGES, device="cpu")
    model.tokenizer.stop_ids = set(range(1, 300, 6))
    oracles = [Seq2SeqOracle(folder, "t5", adapter) for adapter in adapters]
    assert_step_matches(model, adapters[1], oracles, token_logprobs, 0.7)


# ---- Sampling ----


def test_it_learns_and_reads_the_checkpoint_once(tiny, monkeypatch):
    reads, load_into = [], Checkpoint.load_into
    monkeypatch.setattr(Checkpoint, "load_into", lambda *arguments: reads.append(1) or load_into(*arguments))
    model = cplcore.Model(tiny(terse=True), **LANGUAGES, device="cpu")
    options = SMALL | {"samples": 16, "max_steps": 20, "lr": 0.02, "kl": 0.01, "condition": "sent"}
    rewards = [line["reward"] for line in cplcore.train(model, ROWS, metric=vowels, **options)]
    assert fmean(rewards[-4:]) > 1.5 * fmean(rewards[:4]) and len(reads) == 1 and model.adapter


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_graphs_of_the_first_step_see_every_later_update(tiny, monkeypatch, device):
    def samples(with_graphs):
        model = cplcore.Model(tiny(), **LANGUAGES, backend="triton", device=device)
        if device == "cpu":  # the interpreter is slow
            model.kernels = IN_PYTORCH._replace(decode="triton", sampler="triton", lora="triton")
        options = {"samples": 2, "max_new_tokens": 4, "condition": "sent", "kl": 0, "lora_targets": "v_proj,down_proj"}
        trainer, rollouts, sentences = open_run(model, ROWS, vowels, **options)
        capture, graphs, drawn = rollouts.engine.capture or RecordedGraph, [], []
        rollouts.engine.limits = LIKE_A_GPU
        rollouts.engine.capture = with_graphs and (lambda *given: graphs.append(capture(*given)) or graphs[-1])
        for size in (0.0, 0.5):
            for weight in trainer.parallel.parameters[1::2]:
                weight.data.copy_(size * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
            (group,), _ = rollouts(sentences[:1], 1)
            trainer.finish(trainer.launch(trainer.prepare([group]), lr=0.0))
            drawn.append([answer.tolist() for _, answer in group.completions])
        return drawn, len(graphs)

    (replayed, captures), (eager, _) = samples(True), samples(False)
    assert replayed == eager and replayed[0] != replayed[1] and captures == 1


@pytest.mark.parametrize(("kl", "passes"), [(0, 1), (0.1, 2)])
def test_kl_0_skips_the_second_pass(cpl, job, monkeypatch, kl, passes):
    calls, forward = [], PackedPass.forward
    monkeypatch.setattr(PackedPass, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    cpl("train", **job, kl=kl, max_steps=1, micro_batch_tokens=9999)
    assert len(calls) == passes and ("kl" in read_jsonl(job["out"] / "metrics.jsonl")[0]) == bool(kl)


@pytest.mark.parametrize(
    ("text", "is_faulty"),
    [("Mes amis ont acheté une belle maison.", False), ("", True), (ROWS[0]["src"], True), ("Oui.", True),
     ("mes amis " * 6, True), (" ".join(map(str, range(30))), True)],
    ids=["sound", "empty", "copied", "short", "repetitive", "long"],
)  # fmt: skip
def test_the_default_guards_give_an_output_its_groups_lowest_reward(tiny, monkeypatch, text, is_faulty):
    def scripted(engine, requests, keep_open):
        answers = model.tokenizer.encode_answers([text, "Des amis ont une maison ici.", ROWS[0]["ref"]])
        yield 0, [Decoded(answer.tolist(), False) for answer in answers]

    monkeypatch.setattr(Engine, "generate", scripted)
    model = cplcore.Model(tiny(), **LANGUAGES, device="cpu")
    options = {"objective": "grpo", "samples": 3, "condition": "sent"}
    (line,) = cplcore.train(model, ROWS[:1], metric=lambda _, outputs, __: [9, 0, 3][: len(outputs)], **options)
    assert (line["reward"], line["faulty"]) == pytest.approx((1, 1 / 3) if is_faulty else (4, 0))


# ---- Whole runs ----


def test_a_stopped_run_resumes_to_the_same_bits(cpl, job, tmp_path, tiny):
    job |= {"adapter": write_peft_adapter(tiny(), tmp_path / "adapter", lora_dropout=0.3)}
    cpl("train", **job | {"out": tmp_path / "whole"})
    for _ in range(2):
        with interrupted("train"), pytest.raises(AssertionError, match="stopped and saved"):
            cpl("train", **job)
    assert "holds a run with --kl 0.2, not 0.3" in cpl.fails("train", **job, kl=0.3)
    assert "--max-new-tokens" in cpl.fails("train", **job | {"max_new_tokens": 9})
    cpl("train", **job)
    assert_identical(job["out"], tmp_path / "whole")
    lines = read_jsonl(job["out"] / "metrics.jsonl")
    assert len(lines) == 4 and lines[0]["kl"] == 0 < lines[3]["kl"]
    assert all(lines[0][f"{part}_seconds"] > 0 for part in ("sample", "score", "train"))
    assert "already finished" in cpl("train", **job).err


@pytest.mark.slow
def test_ranks_give_the_same_run_even_if_one_has_nothing_to_do(cpl, job, tmp_path):
    job |= {"batch_size": 1, "max_steps": 4, "valid_corpus": job["data"], "valid_every": 2}
    cpl("train", **job | {"out": tmp_path / "one"})
    finish(start("train", ranks=3, **job))
    assert_equal_to_rounding(job["out"], tmp_path / "one")


def test_the_best_step_by_the_reward_is_kept_in_a_mix_of_directions(cpl, job, tmp_path):
    back = [{"doc": "back", "src": row["ref"], "lp": "fr-en"} for row in ROWS[:3]]
    mix = write_jsonl(
        tmp_path / "mix.jsonl", [{"doc": "1", "src": row["src"], "lp": "en-fr"} for row in ROWS[:6]] + back
    )
    job |= {"data": mix, "valid_corpus": mix, "valid_every": 1, "src_lang": None, "tgt_lang": None, "lr": 0.05}
    cpl("train", **job, mix_temperature=5)
    scores = [line[f"valid/{job['metric']}"] for line in read_jsonl(job["out"] / "metrics.jsonl")]
    options = {"model": job["model"], "adapter": job["out"] / "best", "max_new_tokens": 8, "metrics": job["metric"]}
    cpl("eval", **options, data=mix, device="cpu", resamples=100, out=tmp_path / "eval")
    systems = json.loads((tmp_path / "eval/scores.json").read_text())["systems"]
    assert len(set(scores)) > 1
    assert fmean(system[job["metric"]]["score"] for system in systems.values()) == pytest.approx(max(scores), abs=0.01)


@pytest.mark.slow
def test_comet_in_a_sum_is_a_reward(tiny, tmp_path):
    comet, seen = write_tiny_comet(tmp_path / "comet"), tmp_path / "seen.jsonl"
    spy = f"import json\ndef spy(*texts): open({str(seen)!r}, 'w').write(json.dumps(texts))"
    spy += "; return [1] * len(texts[0])"
    (tmp_path / "spy.py").write_text(spy)
    model = cplcore.Model(tiny(terse=True), **LANGUAGES, device="cpu")
    options = SMALL | {"metric_models": f"comet={comet}", "max_steps": 1, "max_new_tokens": 99, "condition": "sent"}
    metric = f"comet+0.5*{tmp_path / 'spy.py'}:spy"
    (line,) = cplcore.train(model, ROWS, metric=metric, max_length_ratio=99, **options)
    sources, outputs, references = read_jsonl(seen)[0]
    scores = predict(
        comet, [{"src": s, "mt": o, "ref": r} for s, o, r in zip(sources, outputs, references, strict=True)]
    )
    scores, is_empty = scores.reshape(3, 4), np.array([not text for text in outputs]).reshape(3, 4)
    assert line["reward"] == pytest.approx(0.5 + np.where(is_empty, scores.min(1, keepdims=True), scores).mean(), 1e-4)


def test_a_recipe_gives_grpo_its_options_and_the_report_plots_its_lines(cpl, job, tmp_path):
    common = {key: job[key] for key in ("metric", "samples", "batch_size", "max_new_tokens", "device", *LANGUAGES)}
    common |= {"model": str(job["model"]), "data": str(write_jsonl(tmp_path / "rows.jsonl", ROWS[:4])), "max_steps": 2}
    stages = """
        [stages.sft]\ncommand = "train"\nobjective = "sft"
        [stages.grpo]\ncommand = "train"\nobjective = "grpo"\nadapter = "@sft/adapter"
        [stages.eval]\ncommand = "eval"\nadapter = "@grpo/adapter"\nresamples = 100
    """
    lines = [f"{key} = {json.dumps(value)}" for key, value in common.items()]
    (tmp_path / "recipe.toml").write_text("\n".join(["[common]", *lines, stages]))
    cpl("run", tmp_path / "recipe.toml", out=job["out"])
    page = (job["out"] / "report.html").read_text()
    for text in ("grpo: reward", "spread in a group", "groups with equal rewards", "grpo: output length", "sampling"):
        assert text in page
    assert "sft: reward" not in page and read_jsonl(job["out"] / "grpo/metrics.jsonl")[0]["samples"] in (16, 24)
    printed = cpl("run", tmp_path / "recipe.toml", out=job["out"], set="samples=3", dry_run=True).out
    assert [line.split()[2] for line in printed.splitlines()[2:4]] == ["finished", "changed"]


def test_a_dry_run_counts_the_samples(cpl, job):
    four, eight = (cpl("train", **job | {"samples": count}, dry_run=True).out for count in (4, 8))
    alone = [int(text.split("feed the model ")[1].split()[0].replace(",", "")) for text in (four, eight)]
    assert "4 steps over 12 sentences, 3 a step" in four and alone[1] == 2 * alone[0] and not job["out"].exists()


# ---- Errors ----


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"reward.py:6: ZeroDivisionError"),
        ("[float('nan')] * len(outputs)", "it returned nan for sentence"),
        ("[1.0]", "it returned 1 scores for 24 outputs"),
    ],
)
def test_a_reward_that_fails_leaves_the_last_checkpoint_and_can_be_mended(cpl, job, tmp_path, fault, message):
    cpl("train", **job | {"out": tmp_path / "whole"})
    broken = (
        REWARD.replace("vowels", "sound") + "calls = []\ndef vowels(sources, outputs, references): calls.append(1); "
    )
    broken += (
        f"return {fault} if len(calls) > 3 else sound(sources, outputs, references)\nvowels.needs_reference = False"
    )
    (tmp_path / "reward.py").write_text(broken)
    assert message in cpl.fails("train", **job, save_every=1)
    assert len(read_jsonl(job["out"] / "metrics.jsonl")) == 2
    (tmp_path / "reward.py").write_text(REWARD)
    printed = cpl("train", **job).err
    assert "resuming after step 2" in printed and "the code of --metric has changed" in printed
    assert_identical(job["out"], tmp_path / "whole")
    (tmp_path / "reward.py").write_text(REWARD.replace("aeiou", "xyz"))
    assert "other contents of --metric (its code)" in cpl.fails("train", **job)


def test_another_function_of_the_same_name_is_another_run(tiny, tmp_path):
    def train(metric):
        model = cplcore.Model(tiny(), **LANGUAGES, device="cpu")
        return cplcore.train(model, ROWS[:2], metric=metric, out=tmp_path, **SMALL)

    assert train(lambda _, outputs, __: [len(text) for text in outputs])
    assert not train(lambda _, outputs, __: [len(text) for text in outputs])
    with pytest.raises(cplcore.UserError, match="its code"):
        train(lambda _, outputs, __: [-len(text) for text in outputs])


def test_a_run_that_can_learn_nothing_says_why(cpl, job):
    assert cpl("train", **job | {"metric": "placeholders"}).err.count("so --metric teaches nothing") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "chrf"}, "or use a --metric that needs none"),
        ({"lora_rank": 0}, "--lora-rank cannot be 0"),
        ({"samples": 1}, "--samples: Input should be greater than or equal to 2"),
        ({"lora_dropout": 0.1}, "takes no dropout"),
        ({"beta": 0.04}, "its one weight is --kl"),
        ({"valid_data": __file__}, "give --valid-corpus"),
        ({"objective": "sft"}, "--metric goes with --objective grpo"),
        ({"max_length": 5}, "all 12 sentences are longer than --max-length 5"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_at_once(cpl, job, changes, message):
    assert message in cpl.fails("train", **job | changes)
    assert not (job["out"] / "run.json").exists()
