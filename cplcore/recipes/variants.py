"""A stage that is repeated: which copies it has, and what they are called."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from cplcore.recipes.recipe_file import EACH, Assignment, Assignments, Axis
from cplcore.runtime.errors import UserError, did_you_mean

SEED = "seed"  # the axis over which the report takes the mean

Choice = Mapping[str, str]  # a variant's name for each axis


def own_choices(own: Assignments, axes: Mapping[str, Axis]) -> list[Choice]:
    """Over the axes that the stage names. Without any, there is one empty choice."""
    named = []
    for name in own[EACH].value if EACH in own else ():
        if (axis := str(name).replace("-", "_")) not in axes:
            raise UserError(f"{own[EACH].where}: [each] has no axis named {axis!r}{did_you_mean(axis, axes)}")
        named.append(axis)
    named = list(dict.fromkeys(named))
    return [dict(zip(named, names, strict=True)) for names in product(*(axes[axis].running for axis in named))]


def variant_options(choice: Choice, axes: Mapping[str, Axis]) -> Assignments:
    options: Assignments = {}
    for axis, name in choice.items():
        for key, setting in axes[axis].variants[name].items():
            if key in options:
                raise UserError(f"{setting.where}: {key!r} is also set by another axis, in {options[key].where}")
            options[key] = setting
    return options


def agree(first: Choice, second: Choice) -> bool:
    return all(second.get(axis, name) == name for axis, name in first.items())


def with_inherited(choice: Choice, sources: Iterable[Sequence[Choice]]) -> list[Choice]:
    """`sources` hold the choices of each stage that is read."""
    choices = [choice]
    for copies in sources:
        choices = [{**own, **other} for own in choices for other in copies if agree(own, other)]
    return choices


def _labels(choice: Choice, axes: Mapping[str, Axis]) -> list[str]:
    """In the order of [each], with the seed last."""
    in_order = sorted((axis for axis in axes if axis in choice), key=lambda axis: axis == SEED)
    return [axis * axes[axis].is_list + choice[axis] for axis in in_order]


def copy_name(stage: str, choice: Choice, axes: Mapping[str, Axis]) -> str:
    return "-".join([stage, *(re.sub(r"[^\w.+-]+", "_", label) for label in _labels(choice, axes))])


def row_name(system: Assignment, choice: Choice, axes: Mapping[str, Axis]) -> str:
    """Each `{axis}` is filled in, and the variants that it leaves out are added."""
    left_out = {axis: name for axis, name in choice.items() if axis != SEED}

    def filled(match: re.Match[str]) -> str:
        if (axis := match[1].replace("-", "_")) not in choice:
            raise UserError(f"{system.where}: the stage is not repeated over {axis!r}{did_you_mean(axis, choice)}")
        left_out.pop(axis, None)
        return choice[axis]

    name = re.sub(r"\{([\w-]+)\}", filled, system.value) if choice else system.value
    return " ".join([name, *_labels(left_out, axes)])
