"""Do encoder-decoders learn from scratch? Train small ones, beside a Transformer that transformers trains.

    OMP_NUM_THREADS=1 python -m benchmarks.learning.scratch train.jsonl dev.jsonl

--out is a folder. A system whose result it already holds is not trained again.
"""

import argparse
import random
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sacrebleu import corpus_bleu, corpus_chrf
from tabulate import tabulate

from benchmarks.support import harness
from cplcore import Model, join_ranks, read_corpus, train, translate
from cplcore.corpus.corpus import Corpus
from cplcore.runtime.text import read_json_object
from cplcore.seq2seq.scratch import write_untrained
from cplcore.settings import ScratchSettings

PEER = "transformers"
SYSTEMS = {"Transformer": "transformer-base", PEER: "transformer-base", "MEGA": "mega", "LightConv": "lightconv-base"}
BATCH_SIZE, MAX_NEW_TOKENS = 64, 100
LR, WARMUP_STEPS, BETA2 = 2e-3, 400, 0.98
DROPOUT, SMOOTHING = 0.1, 0.1


def with_ours(folder: Path, data: Corpus, test: Corpus, steps: int, seed: int) -> list[str]:
    options: dict[str, Any] = {"max_steps": steps, "batch_size": BATCH_SIZE, "seed": seed}
    options |= {"lr": LR, "warmup_steps": WARMUP_STEPS, "schedule": "inverse-sqrt", "adam_beta2": BETA2}
    options |= {"dropout": DROPOUT, "label_smoothing": SMOOTHING}
    with join_ranks("cpu", sharded=True) as ranks:
        model, out = Model(folder, ranks=ranks), folder.with_name("trained")
        train(model, data, objective="sft", condition="sent", lora_rank=0, out=out, **options)
        return translate(model, test, condition="sent", max_new_tokens=MAX_NEW_TOKENS)


def _batches(rows: list[Any], seed: int) -> Iterator[list[Any]]:
    rng = random.Random(seed)
    while True:
        order = rng.sample(rows, len(rows))
        yield from (order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE))


def with_transformers(folder: Path, data: Corpus, test: Corpus, steps: int, seed: int) -> list[str]:
    """Train from the same first weights, with another order of the data and other dropout masks, and translate."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dropout=DROPOUT).train()
    weights = [weight for name, weight in model.named_parameters() if "embed_positions" not in name]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, BETA2), weight_decay=0.0, fused=True)
    rows = [(sentence.src, sentence.ref) for sentence in data.complete_sentences()]
    for step, batch in enumerate(islice(_batches(rows, seed), steps), 1):
        optimizer.zero_grad()
        batch.sort(key=lambda row: len(row[0]))
        parts, tokens = [batch[start : start + 16] for start in range(0, len(batch), 16)], 0  # to spare it padding
        for sources, references in (map(list, zip(*part, strict=True)) for part in parts):
            labels = tokenizer(references, padding=True, return_tensors="pt")["input_ids"]
            starts = model.prepare_decoder_input_ids_from_labels(labels)
            logits = model(**tokenizer(sources, padding=True, return_tensors="pt"), decoder_input_ids=starts).logits
            is_real = labels != tokenizer.pad_token_id
            F.cross_entropy(logits[is_real], labels[is_real], reduction="sum", label_smoothing=SMOOTHING).backward()
            tokens += int(is_real.sum())
        for weight in weights:
            weight.grad /= tokens
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = LR * min(step / WARMUP_STEPS, (WARMUP_STEPS / step) ** 0.5)
        optimizer.step()
    outputs, model = [], model.eval()
    for start in range(0, len(test), BATCH_SIZE):
        texts = [sentence.src for sentence in test[start : start + BATCH_SIZE]]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS)
        outputs += tokenizer.batch_decode(written, skip_special_tokens=True)
    return outputs


def measure(system: str, seed: int, arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    languages = {"src_lang": arguments.src_lang, "tgt_lang": arguments.tgt_lang}
    data, test = (read_corpus(path, **languages) for path in (arguments.train, arguments.test))
    sizes = {name: getattr(arguments, name) for name in ("width", "layers", "vocab_size")}
    untrained = folder / "untrained"
    untrained.mkdir(parents=True, exist_ok=True)
    counts = write_untrained(
        untrained, data, ScratchSettings.checked(sizes | {"architecture": SYSTEMS[system], "seed": seed})
    )
    started = time.process_time()
    outputs = (with_transformers if system == PEER else with_ours)(untrained, data, test, arguments.steps, seed)
    references = [[sentence.ref or "" for sentence in test]]
    scores = {"bleu": corpus_bleu(outputs, references).score, "chrf": corpus_chrf(outputs, references).score}
    return {"system": system, "seed": seed, **counts, **scores, "cpu_seconds": time.process_time() - started}


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/scratch")
    add = parser.add_argument
    add("train", type=Path)
    add("test", type=Path)
    add("--src-lang", default="en")
    add("--tgt-lang", default="de")
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    add("--seeds", type=int, nargs="+", default=[1])
    add("--steps", type=int, default=2000)
    add("--width", type=int, default=128)
    add("--layers", type=int, default=2)
    add("--vocab-size", type=int, default=4000)
    arguments, rows = parser.parse_args(), []
    settings = {name: getattr(arguments, name) for name in ("steps", "width", "layers", "vocab_size")}
    settings |= {"train": arguments.train.name, "test": arguments.test.name}
    for seed in arguments.seeds:
        for system in arguments.systems:
            path = arguments.out / f"{system}-{seed}/result.json"
            if not path.exists():
                harness.write_result(path, {"settings": settings, "row": measure(system, seed, arguments, path.parent)})
            stored = read_json_object(path)
            if stored["settings"] != settings:
                raise SystemExit(f"{path} is of other settings; choose another --out")
            rows.append(stored["row"])
    machine = harness.describe_machine(harness.CPU, ["transformers", "sacrebleu"])
    harness.write_result(arguments.out / "result.json", machine | settings | {"runs": rows})
    print(tabulate(rows, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
