"""Whether a model uses its context: contrastive accuracy and CXMI."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, cycle, groupby, islice

import numpy as np
from numpy.typing import NDArray

from cplcore.corpus.corpus import Document, Sentence
from cplcore.corpus.directions import direction_names
from cplcore.evaluation.contrastive import Item
from cplcore.evaluation.results import Accuracy
from cplcore.evaluation.significance import Bootstrap, are_enough, ratio
from cplcore.method import Condition
from cplcore.metrics.base import Statistics
from cplcore.prompts.tokens import Prompt
from cplcore.prompts.wording import Prompter
from cplcore.settings import EvaluateSettings

# From (prompt, answer) texts and a label for the progress bar to summed log-probabilities.
Logprobs = Callable[[Sequence[tuple[Prompt, str]], str], NDArray[np.float64]]


def _right_answers(
    items: Sequence[Item], prompts: Sequence[Prompt], logprobs: Logprobs, label: str
) -> NDArray[np.bool_]:
    """Strictly: some sets always list the right translation first, so that a tie would pass for knowledge."""
    texts = [[item.sentence.ref or "", *item.wrong] for item in items]
    scores = logprobs([(prompt, text) for prompt, own in zip(prompts, texts, strict=True) for text in own], label)
    by_item = np.split(scores, np.cumsum([len(own) for own in texts])[:-1])
    return np.array([own[0] > own[1:].max() for own in by_item])


def contrastive_accuracy(
    name: str, items: Sequence[Item], settings: EvaluateSettings, prompter: Prompter, logprobs: Logprobs
) -> list[Accuracy]:
    whole_context = max(item.sentence.index for item in items)
    contexts: dict[str, tuple[Condition, int]] = {
        "sent": ("sent", 0),
        "ctx": ("ctx", 0),
        "ctx+target": ("ctx", prompter.settings.target_before or whole_context),
    }
    right = {}
    for label, (condition, target_before) in contexts.items():
        if settings.includes(condition) and (condition == "sent" or settings.condition or prompter.wording.ctx):
            own = prompter.with_settings(target_before=target_before)
            prompts = [own.prompt(item.sentence, condition) for item in items]
            right[label] = _right_answers(items, prompts, logprobs, f"{name} ({label})")

    parts = {"all": list(range(len(items)))}
    for part in sorted({part for item in items for part in item.parts}, key=lambda p: (p.startswith("distance"), p)):
        parts[part] = [number for number, item in enumerate(items) if part in item.parts]
    accuracies = []
    for part, members in parts.items():
        test_data = [(items[number].sentence.src, items[number].wrong) for number in members]
        blocks = [items[number].block for number in members]
        bootstrap = Bootstrap(blocks if are_enough(blocks) else members, settings.resamples, test_data)
        rows = {label: np.stack([100.0 * own[members], np.ones(len(members))], 1) for label, own in right.items()}
        estimates = {label: bootstrap.estimate(own, ratio) for label, own in rows.items()}
        accuracies.append(Accuracy(test_set=name, part=part, items=len(members), by_context=estimates))
    return accuracies


def in_other_documents(sentences: Sequence[Sentence]) -> list[Sentence]:
    """Each sentence with as many segments around it as it has, but taken from the documents after its own.

    In a mix, they are those in the same directions, if there are any: another language would be too easy to ignore.
    """
    groups = [list(own) for _, own in groupby(sentences, lambda sentence: id(sentence.document))]
    documents = [own[0].document for own in groups]
    names = direction_names({sentence.direction for sentence in sentences})
    kinds, moved = [{names[sentence.direction] for sentence in own} for own in groups], []
    for number, own in enumerate(groups):
        later = [*range(number + 1, len(groups)), *range(number)]
        others = (documents[n] for n in [n for n in later if kinds[n] == kinds[number]] or later)
        foreign = Document(islice(cycle(chain.from_iterable(others)), len(documents[number])))
        moved += [replace(sentence, document=foreign) for sentence in own]
    return moved


def cxmi_statistics(sentences: Sequence[Sentence], prompter: Prompter, logprobs: Logprobs) -> dict[str, Statistics]:
    """[segments, 2]: what a context adds to the reference's log-probability, and the reference's tokens."""
    references = [sentence.ref or "" for sentence in sentences]
    tokens = [len(answer) for answer in prompter.tokenizer.encode_answers(references)]

    def under(placed: Sequence[Sentence], condition: Condition, label: str) -> NDArray[np.float64]:
        prompts = (prompter.prompt(sentence, condition) for sentence in placed)
        return logprobs(list(zip(prompts, references, strict=True)), f"cxmi ({label})")

    alone = under(sentences, "sent", "sent")
    contexts = {"own document": sentences, "other document": in_other_documents(sentences)}
    return {label: np.stack([under(own, "ctx", label) - alone, tokens], 1) for label, own in contexts.items()}
