"""`cpl eval`."""

from pathlib import Path

from cplcore.cli.job import LockedFolder, join_ranks, open_model
from cplcore.cli.options import EvalOptions
from cplcore.evaluation.hypotheses import read_test_set, system_names
from cplcore.evaluation.scoring import score
from cplcore.evaluation.settings import EvaluateSettings, ScoreSettings
from cplcore.runtime.errors import UserError, did_you_mean


def _systems(paths: list[Path], baseline: Path | None) -> tuple[dict[str, Path], str | None]:
    """By name, and the baseline's name. It is one of `paths`, by name or path, or else a further system."""
    systems = dict(zip(system_names(paths), paths, strict=True))
    if baseline is None:
        return systems, None
    for name, path in systems.items():
        if path.samefile(baseline) if path.exists() and baseline.exists() else name == str(baseline):
            return systems, name
    if not baseline.exists():
        hint = did_you_mean(str(baseline), systems)
        raise UserError(f"--baseline {baseline} is no file or folder, and no name of one in --hyp{hint}")
    return _systems([baseline, *paths], baseline)


def run(options: EvalOptions) -> None:
    corpora, more_references = options.corpora(), options.further_references
    with join_ranks(options.device) as ranks:
        out = LockedFolder(options, "eval", ranks)
        if options.hyp:
            systems, baseline = _systems(options.hyp, options.baseline)
            files = [path for path in systems.values() if not path.is_dir()]
            corpus = (
                read_test_set(corpora, {}, more_references, files) if options.data or options.ref or files else None
            )
            given = options.given(ScoreSettings) | options.model_dump(include={"metrics"}, exclude_unset=True)
            report = score(systems, corpus, baseline=baseline, out=out, **given)
        else:
            from cplcore.evaluation.evaluate import evaluate  # only now: scoring files may need no PyTorch

            model = open_model(options, ranks)
            test_set = read_test_set(corpora, model.prompting.languages, more_references, []) if options.data else None
            report = evaluate(model, test_set, metrics=options.metrics, out=out, **options.given(EvaluateSettings))
        if ranks.is_main:
            print(report)
