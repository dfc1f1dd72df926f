"""`cpl eval`."""

from cplcore.cli.job import LockedFolder, join_ranks, open_model
from cplcore.cli.options import EvalOptions
from cplcore.evaluation.hypotheses import read_test_set, system_names
from cplcore.evaluation.scoring import score
from cplcore.evaluation.settings import EvaluateSettings, ScoreSettings


def run(options: EvalOptions) -> None:
    corpora, more_references = options.corpora(), options.further_references
    with join_ranks(options.device) as ranks:
        out = LockedFolder(options, "eval", ranks)
        if options.hyp:
            corpus = read_test_set(corpora, {}, more_references, options.hyp)
            outputs = dict(zip(system_names(options.hyp), options.hyp, strict=True))
            report = score(outputs, corpus, metrics=options.metrics, out=out, **options.given(ScoreSettings))
        else:
            from cplcore.evaluation.evaluate import evaluate  # only now: scoring files may need no PyTorch

            model = open_model(options, ranks)
            test_set = read_test_set(corpora, model.prompting.languages, more_references, []) if options.data else None
            report = evaluate(model, test_set, metrics=options.metrics, out=out, **options.given(EvaluateSettings))
        if ranks.is_main:
            print(report)
