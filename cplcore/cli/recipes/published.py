"""A paper's figures for the user's model and direction, from a CSV with a column for each direction."""

import csv
from collections import defaultdict
from pathlib import Path

from cplcore.cli.recipes.recipe_file import RecipeFile
from cplcore.corpus.languages import language_code
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_lines


def published_figures(recipe: RecipeFile, systems: list[str]) -> dict[str, dict[str, dict[str, float]]]:
    """By system, output and metric. A figure that was published only as a mean over directions is labelled so."""
    setting, common = recipe.top.get("published"), {key: str(own.value) for key, own in recipe.common.items()}
    if not (setting and setting.value and {"model", "src_lang", "tgt_lang"} <= common.keys()):
        return {}
    path = setting.folder / setting.value
    direction = "-".join(language_code(common[key]) for key in ("src_lang", "tgt_lang"))
    figures: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for number, row in enumerate(csv.DictReader(read_lines(path)), 2):
        try:
            is_ours = Path(common["model"]).name.casefold() == row["model"].casefold() and row["system"] in systems
            if is_ours and direction in row:
                label = row["system"] if row[direction] else f"{row['system']}, mean of all directions"
                figures[label][row["output"]][row["metric"]] = float(row[direction] or row["mean"])
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}:{number}: a missing column or a bad figure: {error}") from None
    return figures
