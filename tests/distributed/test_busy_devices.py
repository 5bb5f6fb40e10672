"""What keeps an accelerator from waiting for the host."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim

from support.worlds import on


def data(**options):
    return DataLoader(TensorDataset(*torch.arange(96.0).view(3, 32, 1)), 4, **options)


@on("xla1")
@pytest.mark.parametrize(("workers", "transfers"), [(0, [1, 2, 3, 4, 5, 6, 7, 8]), (1, [2, 3, 4, 5, 6, 7, 8, 8])])
def test_a_batch_reaches_xla_in_one_transfer_and_with_workers_ahead_of_its_step(ranks, workers, transfers):
    def work(_):
        from torch_xla.debug import metrics

        metrics.clear_all()
        return [metrics.metric_data("TransferToDeviceTime")[0] for _ in devshim.loader(data(num_workers=workers))]

    assert ranks.run(work) == [transfers]


@on("xla1")
def test_a_steady_xla_loop_runs_one_graph_a_step(ranks, tmp_path):
    def work(_):
        from torch_xla.debug import metrics

        model, batches = devshim.replicate(nn.Linear(1, 1)), devshim.loader(data())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            metrics.clear_all()
            for x, y, _ in batches:
                optimizer.zero_grad()
                (model(x) - y).mean().backward()
                devshim.reduce_gradients(model, weight=len(y))
                optimizer.step()
                devshim.mark_step()
                devshim.save(model, tmp_path / "x.pt", every=600)
        return metrics.counter_value("UncachedCompile"), metrics.counter_value("CachedCompile")

    assert ranks.run(work) == [(None, 8)]
