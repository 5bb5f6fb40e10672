import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import devshim
from devshim.testing import max_compiles

from support.loaders import trained
from support.worlds import World, each_kind, on

VALUES = torch.arange(11.0) ** 2


@each_kind
def test_each_kind_of_value_gives_the_mean_over_all_samples(ranks):
    def work(_):
        averages = devshim.Averages()
        for x in devshim.loader(DataLoader(VALUES, 4)):
            array = x.cpu().numpy()
            averages.add(tensor=x.mean(), number=float(array.mean()), each=x, large=x > 20, array=array)
            averages.add(half=x.bfloat16().expand(2, -1), scalar=np.float32(array.mean()))
            odd = x % 2 == 1
            averages.add(odd=(x * odd).sum() / odd.sum(), weight=odd.sum())  # Some shares have none, and give NaN.
        return averages.result()

    expected = dict.fromkeys(["tensor", "number", "each", "array", "half", "scalar"], 35) | {"large": 6 / 11, "odd": 33}
    assert ranks.run(work) == [pytest.approx(expected)] * ranks.size


@on("cpu1 cpu3")
def test_the_default_weight_is_that_of_the_steps_own_batch(ranks):
    def work(_):
        averages, validation = devshim.Averages(), devshim.loader(DataLoader(range(9), 9))
        for x in devshim.loader(DataLoader(VALUES, 7)):
            list(validation)
            with devshim.solo():
                list(validation)
            averages.add(loader=x.mean())
        for whole in VALUES.split(7):
            averages.add(split=devshim.split(whole).mean())
        return averages.result()

    assert ranks.run(work) == [pytest.approx({"loader": 35, "split": 35})] * ranks.size


@on("cpu1 cpu3")
def test_an_evaluation_by_split_has_its_own_weights_inside_and_after_training(ranks):
    def work(_):
        running, inside, after = (devshim.Averages() for _ in range(3))

        @torch.no_grad()
        def evaluate(averages):
            for whole in VALUES.split(8):
                averages.add(loss=devshim.split(whole).mean())

        for x in devshim.loader(DataLoader(VALUES, 7)):
            loss = x.requires_grad_().mean()
            evaluate(inside)
            running.add(loss=loss)
        evaluate(after)
        if devshim.is_main():  # On the other ranks both batches have the same size.
            with pytest.raises(devshim.DevshimError, match=r"Pass weight=len\(x\)"):
                running.add(loss=loss.item())
        return [each.result()["loss"] for each in (running, inside, after)]

    assert ranks.run(work) == [pytest.approx([35] * 3)] * ranks.size


@on("cpu2")
def test_a_name_that_only_one_rank_has_and_one_with_no_weight(ranks):
    def work(rank):
        averages = devshim.Averages()
        averages.add(nothing=math.nan, weight=0)
        if rank == 1:
            averages.add(own=3)
        results = averages.result(), averages.result()
        averages.reset()
        return *results, averages.result()

    for first, second, after_reset in ranks.run(work):
        assert math.isnan(first["nothing"]) and first["own"] == second["own"] == 3 and after_reset == {}


def run_epoch(_, path, stop=None, resets_first=False):
    batches, averages = devshim.loader(DataLoader(VALUES, 4)), devshim.Averages()
    state = {"batches": batches, "averages": averages}
    devshim.load(path, into=state, missing_ok=True)
    if resets_first:
        averages.reset()
    for x in trained(batches):
        averages.add(loss=x.mean())
        if batches.step == stop:
            return devshim.save(state, path)
    return averages.result()


@on("cpu1 cpu3 xla2 cuda2")
def test_it_resumes_on_any_world_size(ranks, ranks_of, tmp_path):
    ranks.run(run_epoch, tmp_path / "run.pt", 0)
    ranks_of(World("cpu", 2)).run(run_epoch, tmp_path / "run.pt", 1)
    assert ranks.run(run_epoch, tmp_path / "run.pt") == [pytest.approx({"loss": 35})] * ranks.size


@on("cpu2")
def test_a_reset_that_would_drop_what_was_loaded_is_refused(ranks, tmp_path):
    ranks.run(run_epoch, tmp_path / "run.pt", 0, True)
    assert "after result()" in ranks.errors(devshim.CheckpointError, run_epoch, tmp_path / "run.pt", None, True)


def test_version_1_opens():
    averages = devshim.Averages()
    averages.load_state_dict({"kind": "averages", "version": 1, "sums": {"loss": [3.0, 4.0]}, "is_unread": True})
    assert averages.result() == {"loss": 0.75}


@on("xla1")
def test_it_compiles_no_new_graph_and_runs_none_by_itself(ranks):
    def work(_):
        from torch_xla.debug import metrics

        averages = devshim.Averages()

        def step(number):
            x = devshim.to_device(torch.full((3,), float(number), device="cpu"))
            devshim.mark_step()
            runs = metrics.counter_value("CachedCompile")
            averages.add(mean=x.mean(), each=x, weight=number)
            averages.add(number=number / 7, weight=x.sum())
            assert metrics.counter_value("CachedCompile") == runs
            devshim.mark_step()

        step(2)
        step(3)
        with max_compiles(0):
            for number in (0, 1, 7, 5):
                step(number)
        return averages.result()["each"]

    assert ranks.run(work) == [3]


@pytest.mark.parametrize("value", ["0.5", [1.0], None, torch.ones(1, dtype=torch.complex64), 1j])
def test_a_bad_value_is_refused_and_adds_nothing(value):
    averages = devshim.Averages()
    with pytest.raises(TypeError, match=r"bad is a .*Pass a real number"):
        averages.add(good=1.0, bad=value)
    assert averages.result() == {}
