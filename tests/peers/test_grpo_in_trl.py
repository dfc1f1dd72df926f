"""--objective grpo against TRL's GRPOTrainer on the same samples, and the benchmark that times the two."""

from statistics import fmean

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

import cplcore
from benchmarks.support.trl_trainers import run_grpo
from benchmarks.training import grpo
from cplcore.training import rollouts
from tests.support.benchmarks import run_benchmark
from tests.support.decoding import ROWS
from tests.support.oracle import write_peft_adapter
from tests.support.training import weights

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("kl", [0.0, 0.5])
def test_three_steps_follow_trls(tiny, tmp_path, monkeypatch, kl):
    groups, rewards, sample, advantages = [], [], rollouts.Rollouts.__call__, rollouts.group_advantages

    def keep_groups(*arguments):
        step, line = sample(*arguments)
        groups.extend(step)
        return step, line

    def keep_rewards(*arguments):
        rewards.append(advantages(*arguments)[0])
        return advantages(*arguments)

    monkeypatch.setattr(rollouts.Rollouts, "__call__", keep_groups)
    monkeypatch.setattr(rollouts, "group_advantages", keep_rewards)
    folder = tiny(terse=True)
    adapter = write_peft_adapter(folder, tmp_path / "adapter")
    model = cplcore.Model(folder, adapter, src_lang="en", tgt_lang="fr", context_tokens=8)
    steps = {"batch_size": 2, "samples": 4, "max_steps": 3, "lr": 0.01, "warmup": 0, "schedule": "linear"}
    options = {"kl": kl, "temperature": 0.8, "max_new_tokens": 9, "min_length_ratio": 0, "out": tmp_path / "out"}
    ours = cplcore.train(model, ROWS, objective="grpo", metric="chrf", **steps | options)

    answers = [[answer for _, answer in group.completions] for group in groups]

    def reward(number, ids):
        return rewards[number][[answer.tolist() for answer in answers[number]].index(ids)]

    peer = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter, is_trainable=True)
    same = {"num_generations": 4, "beta": kl, "temperature": 0.8, "loss_type": "dapo", "use_bias_correction_kl": False}
    same |= {"learning_rate": 0.01, "lr_scheduler_type": "linear", "shuffle_dataset": False}
    theirs = run_grpo(peer, [group.completions[0].prompt for group in groups], answers, reward, 16, 16, **same).lines
    for number, (line, expected) in enumerate(zip(ours, theirs, strict=True)):
        for name in ("reward", "grad_norm", "kl")[: 3 if kl else 2]:
            assert line[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-7), name
        # TRL's loss has a ratio of 1 where ours has the log-probability. Their gradients are the same.
        step = groups[4 * number : 4 * number + 4]
        by_token = [
            e.advantage for group in step for e in group.examples for _ in group.completions[e.indices[0]].answer
        ]
        assert kl * line.get("kl", 0) - fmean(by_token) == pytest.approx(expected["loss"], abs=1e-5)
    assert not kl or ours[2]["kl"] > 1e-3
    torch.testing.assert_close(weights(tmp_path / "out"), get_peft_model_state_dict(peer), atol=3e-4, rtol=0)


def test_the_benchmark_runs(tmp_path):
    result = run_benchmark(grpo, "--model tiny --batch-size 1 --peer-batch-sizes 8 --repeats 1", tmp_path)
    assert result["ours_is_faster_by"] > 0 and result["prompt_tokens"][0] > 100
