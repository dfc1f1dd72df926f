"""The whole method on one loaded model, for English to French. SPLIT is a folder that `cpl corpus --out` wrote.

python examples/whole_method.py MODEL SPLIT OUT
torchrun --nproc-per-node 8 examples/whole_method.py MODEL SPLIT OUT
"""

import sys

import cplcore

name, split, out = sys.argv[1:]
sft, preference, test = (cplcore.read_corpus(f"{split}/{part}.jsonl") for part in ("sft", "preference", "test"))

with cplcore.join_ranks() as ranks:
    model = cplcore.Model(name, ranks=ranks, src_lang="en", tgt_lang="fr")

    cplcore.train(model, sft, objective="sft")
    before = cplcore.translate(model, test)

    # The paper ranks by "comet-mean", for which the default filters are meant. chrF needs no download.
    candidates = cplcore.sample(model, preference, metric="chrf")
    pairs = cplcore.select(candidates, min_words=1, min_score=0, max_margin=0.5, ranks=ranks)

    cplcore.train(model, pairs, objective="cpl")
    after = cplcore.translate(model, test)
    model.save(out)

    report = cplcore.score({"SFT": before, "CPL": after}, test, tgt_lang="fr", ranks=ranks)
    if ranks.is_main:
        print(report)
