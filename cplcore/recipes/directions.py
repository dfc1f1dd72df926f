"""A recipe that runs once for each of several directions."""

from pathlib import Path

from cplcore.corpus.directions import direction_names
from cplcore.corpus.languages import language_pair
from cplcore.recipes.recipe import Stage, read_stages
from cplcore.recipes.recipe_file import EACH_DIRECTION, LANGUAGE_KEYS, RecipeFile
from cplcore.runtime.errors import UserError
from cplcore.settings import Direction


def _listed(recipe: RecipeFile) -> list[Direction]:
    setting, directions = recipe.top[EACH_DIRECTION], []
    for name in setting.value:
        if not (isinstance(name, str) and (pair := language_pair(name)) and "-".join(pair) == name):
            raise UserError(f"{setting.where}: {EACH_DIRECTION!r}: {name!r} is not two languages, as in en-de")
        directions.append(Direction(*pair))
    if len(set(direction_names(directions).values())) < len(directions):
        raise UserError(f"{setting.where}: {EACH_DIRECTION!r} names a direction twice")
    tables = *recipe.stages.values(), *recipe.variants.values()
    for own in (table[key] for table in tables for key in LANGUAGE_KEYS if key in table):
        raise UserError(f"{own.where}: with {EACH_DIRECTION!r}, a stage has no languages of its own")
    return directions


def read_all_stages(recipe: RecipeFile, out: Path, only: list[str]) -> list[Stage]:
    """Direction after direction. That of [common] works in `out`, as it does alone, and each other in a subfolder."""
    if EACH_DIRECTION not in recipe.top or not recipe.top[EACH_DIRECTION].value:
        return read_stages(recipe, out, only)
    directions, stages = _listed(recipe), []
    own = Direction(*(str(recipe.common[key].value) if key in recipe.common else None for key in Direction._fields))
    for direction, name in direction_names(directions).items():
        if name in recipe.stages:
            raise UserError(f"[stages.{name}]: that is the name of a direction's folder")
        if len(set(direction_names([own, direction]).values())) == 1:
            of_direction = read_stages(recipe, out, only)
        else:
            languages = {key: recipe.top[EACH_DIRECTION]._replace(value=v) for key, v in direction.languages.items()}
            of_direction = read_stages(recipe._replace(common=recipe.common | languages), out / name, only)
        for stage in of_direction:
            stage.direction, stage.label = name, stage.folder.relative_to(out.absolute()).as_posix()
        stages += of_direction
    return stages
