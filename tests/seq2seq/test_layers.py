"""MEGA and LightConv, against their papers' equations."""

from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore import Model
from cplcore.cli import main
from cplcore.decoding.engine import bytes_per_slot
from cplcore.decoding.scheduler import CPU_LIMITS, Decoded, Request
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion
from tests.seq2seq.equations import read_equations
from tests.support.decoding import CPU, LIKE_A_GPU, generate, make_generator
from tests.support.tiny_models import DEMO

VOCABULARY, POSITIONS, START = 400, 40, 1
STOPS = range(0, VOCABULARY, 5)
# At a width of 64, LightConv has one head, and MEGA's queries have as many numbers as a channel has averages.
WIDTH = 128
LAYERS = {"mega": 2, "lightconv-base": 4}  # the fourth has the widest window, of 31


@pytest.fixture(scope="module", params=LAYERS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "model"
    options = {"architecture": request.param, "data": DEMO["sft"], "src-lang": "en", "tgt-lang": "fr", "out": folder}
    options |= {"width": WIDTH, "layers": LAYERS[request.param], "vocab-size": VOCABULARY, "max-positions": POSITIONS}
    main(["init", *(f"--{name}={value}" for name, value in options.items())])
    # The first weights hide mistakes: biases are zero, norms are alike, and MEGA's attention is almost even.
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in sorted(weights.items()):
        drawn = torch.randn(weight.shape, generator=generator)
        if name.endswith("norm.weight"):  # with mixed signs, or the tied head repeats its input
            drawn = drawn.sign() + 0.2 * drawn
        elif name.endswith(("out_proj.weight", "fc2.weight")):  # or all tokens' states grow alike
            drawn *= 0.5 * weight.shape[1] ** -0.5
        elif name.endswith(".weight"):
            drawn *= 1.5 * weight.shape[1] ** -0.5
        weights[name] = 0.1 * drawn if name.endswith(".bias") else drawn
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def tokens(length, seed):
    return np.random.default_rng([length, seed]).integers(2, VOCABULARY, length).tolist()


def prompt(source, prefix):
    return np.array([-len(source), *source, *prefix], np.int32)


def examples():
    """Return sources, decoder prefixes and answers, of lengths that need several attention blocks, and padding."""
    long, middle, short, answer = tokens(POSITIONS, 0), tokens(33, 0), tokens(5, 0), tokens(POSITIONS, 1)
    return [
        (long, [START], answer),
        (short, [START], answer[:9]),  # the same answer to another source
        (long, [START], answer[:20] + tokens(14, 2)),
        (long, [START], answer[:4]),
        (long, [START], tokens(1, 3)),
        (middle, [START, *answer[:6]], tokens(11, 4)),
        (middle, [START], answer[:3] + tokens(5, 5)),  # leaves the prefix above
        (middle, [7], tokens(2, 6)),
        (tokens(1, 7), [START], tokens(18, 8)),
        (tokens(2, 9), [START], tokens(1, 10)),
    ]


def packed_logprobs(network, batch):
    completions = [Completion(prompt(source, prefix), np.array(answer, np.int32)) for source, prefix, answer in batch]
    return PackedPass(network)(network.pack(completions, CPU))


def reference_logprobs(equations, batch):
    encode, rows = cache(equations.encode), []
    for source, prefix, answer in batch:
        logprobs = equations.logprobs(encode(tuple(source)), prefix + answer[:-1])[len(prefix) - 1 :]
        rows.append(logprobs[range(len(answer)), answer])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def load(folder):
    return Model(folder, device="cpu", dtype="float32").training_network()


@torch.no_grad()
def test_log_probabilities_equal_the_equations_together_and_alone(folder):
    network, batch = load(folder), examples()
    expected = reference_logprobs(read_equations(folder), batch)
    torch.testing.assert_close(packed_logprobs(network, batch).double(), expected, rtol=0, atol=5e-5)
    for example, row in zip(batch, expected, strict=True):  # then the windows are cut to the longest sequence
        (alone,) = packed_logprobs(network, [example])
        torch.testing.assert_close(alone.double(), row[: len(alone)], rtol=0, atol=5e-5)


def test_every_gradient_equals_the_equations_with_and_without_checkpointing(folder):
    equations, network, batch = read_equations(folder), load(folder).requires_grad_(), examples()
    factors = torch.randn(len(batch), POSITIONS, generator=torch.Generator().manual_seed(0))
    (factors * reference_logprobs(equations, batch)).sum().backward()
    for network.activation_checkpointing in (False, True):
        network.zero_grad()
        (factors * packed_logprobs(network, batch)).sum().backward()
        gradients = {}
        for weight, parts in network.checkpoint_layout():
            gradients |= zip(parts, weight.grad.split(list(parts.values())), strict=True)
        assert gradients.keys() == equations.weights.keys()
        for name, gradient in gradients.items():
            expected = equations.weights[name].grad
            if name.endswith("k_proj.bias"):  # it adds the same to all of a query's scores
                assert expected.norm() < 1e-12 and gradient.norm() < 1e-4, name
            else:
                assert (gradient - expected).norm() < 1e-4 * expected.norm(), name


def greedy(logprobs_after, limit):
    output = []
    while len(output) < limit:
        if (token := int(logprobs_after(output).argmax())) in STOPS:
            return Decoded(output, False)
        output.append(token)
    return Decoded(output, True)


def beam_search(logprobs_after, limit, beams):
    """Search by the rules of transformers: the best mean wins, and the search ends once no beam is among the best."""
    running, ended = [(0.0, [])], []
    for length in range(1, limit + 1):
        longer = [
            (total + logprob, [*output, token])
            for total, output in running
            for token, logprob in enumerate(logprobs_after(output).tolist())
        ]
        longer.sort(reverse=True)
        ended += [(total / length, beam) for total, beam in longer[:beams] if beam[-1] in STOPS or length == limit]
        ended = sorted(ended, reverse=True)[:beams]
        running = [(total, beam) for total, beam in longer if beam[-1] not in STOPS][:beams]
        if len(ended) == beams and running[0][0] / length <= ended[-1][0]:
            break
    *output, last = ended[0][1]
    return Decoded(output, False) if last in STOPS else Decoded([*output, last], True)


@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_decoding_in_a_small_cache_equals_a_plain_search_on_the_equations(folder, cached_states, beams):
    equations, requests, expected, states = read_equations(folder), [], [], []
    # The lengths of a source and of a prefix, and a limit. The long prefix makes the widest window slide.
    sizes = [(35, 0, 14), (1, 0, 9), (6, 29, 5), (9, 1, 10), (3, 0, 1), (7, 4, 7), (12, 0, 22), (4, 2, 12)]
    for seed, (length, forced, limit) in enumerate(sizes):
        source, prefix = tokens(length, seed), [START, *tokens(forced, seed)]
        encoded = equations.encode(source)

        def logprobs_after(output, encoded=encoded, prefix=prefix):
            return equations.logprobs(encoded, prefix + output)[-1]

        output = greedy(logprobs_after, limit) if beams == 1 else beam_search(logprobs_after, limit, beams)
        requests.append(Request(prompt(source, prefix), limit, [None] * beams))
        expected.append([output])
        states.append(equations.states(encoded, prefix + output.tokens)[forced : forced + limit])
    assert {output.cut_off for (output,) in expected} == {False, True}

    generator = make_generator(folder, dtype="float32")
    generator.beams = beams
    engine = generator.engine()
    engine.stop_ids, engine.cache_bytes = STOPS, (50 + 30 * beams) * bytes_per_slot(engine.model.config, torch.float32)
    for engine.limits in (CPU_LIMITS, LIKE_A_GPU):
        cached_states.clear()
        assert generate(engine, requests) == expected
        # A small mistake changes no token, so each state on the way to an output must be among the steps' too.
        errors = (torch.cat(states)[:, None] - torch.cat(cached_states)).abs().amax(2)
        assert errors.nan_to_num(torch.inf).amin(1).max() < 5e-5


@pytest.mark.parametrize("batch_limits", [CPU_LIMITS, LIKE_A_GPU], ids=["cpu", "like a gpu"])
@torch.no_grad()
def test_an_output_may_reach_the_last_position_between_two_syncs(folder, batch_limits):
    equations, source, prefix = read_equations(folder), tokens(3, 0), [START, *tokens(POSITIONS - 3, 0)]
    engine = make_generator(folder, dtype="float32").engine()
    engine.limits, engine.stop_ids = batch_limits, ()
    ((output,),) = generate(engine, [Request(prompt(source, prefix), 3, [None])])
    logprobs = equations.logprobs(equations.encode(source), prefix + output.tokens[:-1])
    assert output == Decoded(logprobs[-3:].argmax(1).tolist(), True)
