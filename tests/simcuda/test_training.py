"""Training on a simulated device gives what it gives on the CPU."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.SiLU(), nn.Linear(6, 2))


def normalized(convolution, batch_norm):
    return nn.Sequential(convolution(2, 4, 2, groups=2), batch_norm(4), nn.ReLU())


MODELS = {
    "mlp": (mlp, torch.randn(5, 4)),
    "conv1d": (lambda: normalized(nn.Conv1d, nn.BatchNorm1d), torch.randn(3, 2, 4)),
    "conv2d": (lambda: normalized(nn.Conv2d, nn.BatchNorm2d), torch.randn(3, 2, 4, 4)),
    "conv3d": (lambda: normalized(nn.Conv3d, nn.BatchNorm3d), torch.randn(3, 2, 3, 3, 3)),
    "lstm": (lambda: nn.LSTM(4, 3, num_layers=2, bidirectional=True), torch.randn(3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 3, num_layers=2), torch.randn(3, 2, 4)),
    "lstm without bias": (lambda: nn.LSTM(4, 3, bias=False), torch.randn(3, 2, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 3), torch.randn(2, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), torch.randn(3, 2, 4)),
    "sparse embedding": (lambda: nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3, 1])),
}


def train(model, inputs, make_optimizer):
    optimizer = make_optimizer(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        output = model(inputs)
        if isinstance(output, tuple):
            output = output[0]
        output.sin().mean().backward()
        optimizer.step()
    return model.state_dict()


def assert_trains_as_on_the_cpu(model, inputs, on_cpu, on_device):
    actual = train(copy.deepcopy(model).to("cuda:1"), inputs.to("cuda:1"), on_device)
    assert {value.device for value in actual.values()} == {torch.device("cuda:1")}
    torch.testing.assert_close(actual, train(model, inputs, on_cpu), check_device=False)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("make_model", "inputs"), MODELS.values(), ids=MODELS)
def test_a_model_trains_as_on_the_cpu(make_model, inputs):
    assert_trains_as_on_the_cpu(make_model(), inputs, torch.optim.SGD, torch.optim.SGD)


@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_adam_steps_as_on_the_cpu(option):
    on_device = functools.partial(torch.optim.Adam, **{option: True})
    assert_trains_as_on_the_cpu(mlp(), torch.randn(5, 4), torch.optim.Adam, on_device)


def test_sparse_adam_steps_as_on_the_cpu():
    make_model, inputs = MODELS["sparse embedding"]
    assert_trains_as_on_the_cpu(make_model(), inputs, torch.optim.SparseAdam, torch.optim.SparseAdam)


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**8, False), (2.0**40, True)])
def test_the_grad_scaler_skips_a_step_that_overflows(scale, overflows):
    model = mlp().cuda()
    before = model[0].weight.clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(init_scale=scale)
    with torch.autocast("cuda"):
        logits = model(torch.randn(3, 4, device="cuda"))
        loss = -logits.log_softmax(1)[:, 0].mean()
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(model[0].weight, before) == overflows
    assert (scaler.get_scale() < scale) == overflows


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_scales_gradients_to_the_limit(foreach):
    weights = [torch.ones(2, device="cuda:1", requires_grad=True) for _ in range(2)]
    (3 * weights[0][0] + 4 * weights[1][0]).backward()
    assert nn.utils.clip_grad_norm_(weights, 1.0, foreach=foreach).item() == 5
    assert [weight.grad[0].item() for weight in weights] == pytest.approx([0.6, 0.8])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_evaluates_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), num_layers=1).eval()
    inputs = torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, False], [False, False, True]])
    expected = encoder(inputs, src_key_padding_mask=padding)
    actual = encoder.cuda()(inputs.cuda(), src_key_padding_mask=padding.cuda()).cpu()
    torch.testing.assert_close(actual[~padding], expected[~padding])


def test_the_ctc_loss_needs_no_cudnn():
    log_probabilities = torch.randn(4, 1, 3).log_softmax(2)
    labels = torch.tensor([[1, 2]])
    actual = nn.functional.ctc_loss(log_probabilities.cuda(), labels.cuda(), [4], [2])
    torch.testing.assert_close(actual.cpu(), nn.functional.ctc_loss(log_probabilities, labels, [4], [2]))


def gradient_of(function):
    torch.manual_seed(0)
    inputs = torch.randn(5, 4, device="cuda", requires_grad=True)
    function(inputs).sum().backward()
    return inputs.grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(reentrant):
    model = nn.Sequential(nn.Dropout(), mlp()).cuda()
    checkpointed = functools.partial(checkpoint, model, use_reentrant=reentrant)
    torch.testing.assert_close(gradient_of(checkpointed), gradient_of(model))


def test_a_compiled_model_gives_the_same_gradient():
    model = mlp().cuda()
    torch.testing.assert_close(gradient_of(torch.compile(model, backend="aot_eager")), gradient_of(model))
