import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devshim
from devshim._runtime import current_context
from devshim._runtime.hooks import StepHooks

from support.devices import CUDA, XLA, device_fixture, here, on  # noqa: F401


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1))


HEALTHY = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)), torch.randn(14, 4)),
    "cnn": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3)),
        torch.randn(14, 1, 4, 4),
    ),
    "lstm": (Recurrent, torch.randn(14, 2, 4)),
    "transformer": (Transformer, F.pad(torch.randint(1, 9, (14, 3)), (0, 1))),
}


def train_and_evaluate(model, inputs, optimizer_type):
    devshim.seed(1)
    model = devshim.to_device(copy.deepcopy(model))
    optimizer = optimizer_type(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    batches, results = list(zip(inputs.split(4), (torch.arange(14) % 3).split(4))), []
    for _ in range(3):
        model.train()
        for x, y in map(devshim.to_device, batches):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            schedule.step()
            devshim.mark_step()
            results.append(loss.item())
        model.eval()
        for x, _ in map(devshim.to_device, batches[2:]):
            with torch.no_grad():
                scores = model(x)
            devshim.mark_step()
            results += scores.flatten().tolist() if scores.is_cpu else scores.cpu().flatten().tolist()
    return results


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_has_no_finding_and_the_same_results(device, name, capsys):
    build, inputs = HEALTHY[name]
    model, optimizer_type = build(), torch.optim.AdamW if name == "mlp" else torch.optim.SGD  # SGD compiles faster
    with devshim.check() as report:
        checked = train_and_evaluate(model, inputs, optimizer_type)
    assert (report.findings, report.syncs, report.fallbacks, report.steps) == ([], {}, {}, 18)
    assert capsys.readouterr().out == ""
    # check() reads values in mid-step, so XLA fuses other operators and may round differently.
    tolerance = 1e-6 if device.type == "xla" else 0
    assert checked == pytest.approx(train_and_evaluate(model, inputs, optimizer_type), rel=0, abs=tolerance)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|nested_tensor)")
def test_unusual_but_correct_code_is_left_alone(device):
    gru, decoder = devshim.to_device((nn.GRU(2, 2), nn.TransformerDecoder(nn.TransformerDecoderLayer(2, 1, 2), 1)))
    x, ids, table = torch.ones(3, 1, 2).to(device), torch.tensor([1]), nn.Embedding(2, 1, sparse=True)
    with devshim.check() as report:
        causal = nn.Transformer.generate_square_subsequent_mask(3, device)
        decoder(gru(x)[0], x, tgt_mask=causal).sum().backward()
        devshim.mark_step()
        copy.deepcopy([table, decoder])[0](ids).backward()
        if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript.
            assert torch.jit.trace(table, ids)(ids) == table.weight[1]
        assert nn.LazyLinear(3)(torch.ones(2)).shape == (3,)
        with torch.device("meta"):
            assert nn.Embedding(2, 5)(torch.tensor([1])).shape == (1, 5)
    assert report.findings == []


def installed():
    tables = {
        name: dict(table)
        for name, table in vars(nn.modules.module).items()
        if isinstance(table, dict) and name.startswith("_global")
    }
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return (
        tables,
        modes,
        torch._C._is_torch_function_enabled(),
        list(current_context().state(StepHooks).hooks),
    )


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, None])
def test_nothing_is_left_installed(error):
    def fail(*_):
        if error:
            raise error

    layer, before = nn.TransformerEncoderLayer(4, 2, 8).eval(), installed()
    layer.linear1.register_forward_hook(fail)
    try:
        with devshim.check(), devshim.check():
            assert installed() != before
            layer(torch.ones(2, 1, 4))
    except (ValueError, KeyboardInterrupt) as caught:
        assert type(caught) is error
    assert installed() == before
    with pytest.raises(IndexError, match="index out of range in self"):
        nn.Embedding(2, 1)(torch.tensor(2))


def test_another_thread_is_not_watched():
    with devshim.check() as report:
        thread = threading.Thread(target=nn.Tanh(), args=[torch.tensor(torch.nan)])
        thread.start()
        thread.join()
    assert report.findings == []


class Log(nn.Module):
    def forward(self, x):
        return {"value": x.log()}["value"]


def test_the_first_nan_is_named_by_module(device, capsys):
    model = devshim.to_device(nn.Sequential(nn.Identity(), nn.Sequential(Log(), nn.Linear(1, 1)), nn.Tanh()))
    with devshim.check() as report:
        for value in (1.0, -1.0, -1.0):
            model(torch.tensor([value]).to(device))
            devshim.mark_step()
    [finding] = report.findings
    assert "the output of 1.0 (Log in Sequential)" in finding and "step 2" in finding
    assert capsys.readouterr().out == f"{report}\n" and finding in str(report)


def test_a_nan_from_the_data_or_in_the_loss(device):
    model = devshim.to_device(nn.Sequential(nn.Linear(1, 1)))
    with devshim.check() as from_data:
        model(torch.tensor([torch.nan]).to(device))
    with devshim.check() as in_loss:
        (-model(torch.ones(1).to(device)).exp()).sqrt().backward()
    assert "the input of 0 (Linear(" in from_data.findings[0]
    assert f"the loss at {here(-2)}" in in_loss.findings[0]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(5, 2)

    def forward(self, x):
        return x + self.table[: len(x)]


@on("cpu", XLA, CUDA)
def test_a_tensor_on_the_wrong_device_is_named_with_its_holder(device):
    def place(obj):  # the CPU needs another device to be wrong about
        return devshim.to_device(obj, "meta" if device.type == "cpu" else None)

    model = place(nn.Sequential(nn.Linear(2, 2), Positions()))
    with devshim.check():
        with pytest.raises(devshim.DevshimError, match=r"Sequential\.1\.table .* is on cpu.*register_buffer"):
            model(place(torch.ones(3, 2)))
        with pytest.raises(
            devshim.DevshimError, match=r"a tensor of shape \(3, 2\) is on cpu.*in 0 \(Linear.*to_device"
        ):
            model(torch.ones(3, 2))
        model[1] = nn.Linear(2, 1)
        with pytest.raises(devshim.DevshimError, match=r"Sequential\.1\.weight .* is on cpu.*replicate"):
            model(place(torch.ones(3, 2)))


@on(XLA, CUDA)
def test_what_may_mix_devices(device):
    x, host = torch.ones(3, 2).to(device), torch.zeros(3, 2)
    with devshim.check():
        results = [
            x * torch.tensor(2.0),
            x[torch.tensor([0, 1, 2])],
            host.to(x),
            host.type_as(x),
            x.clone().copy_(host),
        ]
        packed = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([3, 1]))
    assert [result.sum().item() for result in results] == [12, 6, 0, 0, 0] and len(packed.data) == 4
