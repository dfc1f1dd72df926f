"""Choosing tile sizes. A stand-in clock takes the place of the GPU's."""

import pytest
import torch

triton = pytest.importorskip("triton")
from cpl_kernels._common import tuning  # noqa: E402

CHOICES = [{"TILE": 16}, {"TILE": 32}, {"TILE": 64}]


class Kernel:
    """Records the tile size of each launch, and takes `costs[tile]` to run."""

    def __init__(self, costs):
        self.costs, self.tiles = costs, []

    def __getitem__(self, grid):
        def run(*arguments, TILE, **constants):
            self.tiles.append(TILE)
            self.cost = self.costs[TILE]()

        return run


@pytest.fixture
def launch(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning, "_can_time", lambda tensor: True)
    monkeypatch.setattr(tuning, "_identity", lambda kernel, device: "one card")

    def launch(kernel, rows=5, size=8):
        monkeypatch.setattr(tuning, "_milliseconds", lambda run: run() or kernel.cost)
        tuning.launch(kernel, CHOICES, lambda tiles: rows, torch.zeros(rows, size), rows, SIZE=size)
        return kernel.tiles

    return launch


def fastest_at(best):
    return Kernel({tile: lambda tile=tile: abs(tile - best) for tile in (16, 32, 64)})


def test_tiles_are_timed_once_for_all_batches_and_again_for_another_model(launch):
    kernel = fastest_at(32)
    launch(kernel)
    assert launch(kernel, rows=999) == [16, 32, 64, 32, 32]
    assert launch(kernel, size=9)[5:] == [16, 32, 64, 32]


def test_a_later_process_keeps_the_choice(launch):
    launch(fastest_at(64))
    assert launch(fastest_at(16)) == [64]


def test_of_two_ranks_that_time_at_once_the_first_to_finish_decides(launch):
    slower = fastest_at(16)
    slower.costs[64] = lambda: launch(fastest_at(32)) and 99
    assert launch(slower)[-1] == 32


def test_tiles_that_do_not_fit_the_card_are_passed_over(launch):
    def too_large():
        raise triton.OutOfResources(200_000, 100_000, "shared memory")

    kernel = fastest_at(64)
    kernel.costs[64] = too_large
    assert launch(kernel)[-1] == 32


def test_a_cache_that_takes_no_record_is_a_warning(launch, tmp_path):
    (tmp_path / "cpl-tiles").touch()
    with pytest.warns(UserWarning, match="cannot keep its tile sizes"):
        assert launch(fastest_at(32))[-1] == 32
