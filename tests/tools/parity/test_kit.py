"""The kit passes what agrees, and fails what does not, in words that lead to the fault."""

import collections
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Independent, Laplace, LogNormal, Normal
from torch.nn.utils.rnn import PackedSequence

import devshim
from devshim import testing
from devshim.testing import assert_parity, max_compiles

on_each_device = pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.xla), pytest.param("cuda", marks=pytest.mark.cuda)]
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def failure(backend, fn, *args, **options):
    with pytest.raises(AssertionError) as caught:
        assert_parity(fn, *args, backends=[backend], **options)
    return str(caught.value)


def planted(on_cpu, on_device):
    return lambda x: on_cpu(x) if x.is_cpu else on_device(x)


def with_gradient_times(factor):
    return lambda x: x.detach() + (x - x.detach()) * factor


class Planted(nn.Module):
    def __init__(self, on_device):
        super().__init__()
        self.act = planted(lambda x: x, on_device)

    def forward(self, x):
        return self.act(x)


class Holder:
    def __init__(self, value):
        self.value, self.device, self.owner = value, value.device, self


class Deep(nn.Module):
    def __init__(self, layer_13):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(20))
        self.layers[13] = layer_13

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def test_the_cpu_comes_first_and_has_a_device():
    assert testing.backends()[0] == "cpu"
    assert testing.device(" CPU ") == torch.device("cpu")


@pytest.mark.parametrize("backends", [["cpu"], [], "cpu"])
def test_the_cpu_alone_is_nothing_to_compare_with(backends):
    with pytest.raises(devshim.BackendError, match="nothing to compare"):
        assert_parity(torch.sin, torch.ones(2), backends=backends)


def test_a_machine_with_one_backend_does_not_pass(monkeypatch):
    monkeypatch.setattr("devshim._backends.available_backends", lambda: ["cpu"])
    with pytest.raises(devshim.BackendError, match=r"pip install 'devshim\[xla\]'"):
        assert_parity(torch.sin, torch.ones(2))


def test_a_missing_backend_is_an_error_and_an_unknown_one_is_a_wrong_argument():
    with pytest.raises(devshim.BackendError, match="mtia"):
        assert_parity(torch.sin, torch.ones(2), backends=["mtia"])
    with pytest.raises(ValueError, match="'gpu'"):
        testing.device("gpu")


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="fn is a Tensor"):
        assert_parity(torch.ones(2).sin())
    with pytest.raises(ValueError, match="rtol is -1"):
        assert_parity(torch.sin, torch.ones(2), rtol=-1)
    with pytest.raises(ValueError, match="n is -1"), max_compiles(-1):
        pass


@pytest.mark.xla
def test_importing_the_kit_and_listing_backends_loads_neither_torch_xla_nor_hypothesis():
    code = "import sys, devshim.testing as t; print(t.backends()[-1], {'torch_xla', 'hypothesis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "xla set()"


@pytest.mark.xla
def test_xla_backward_passes_work_after_a_cpu_one_in_a_fresh_process():
    code = """
        import torch
        from devshim import testing
        for backend in ("cpu", "xla"):
            x = torch.ones(1, device=testing.device(backend), requires_grad=True)
            (3 * x).sum().backward()
            print(x.grad.item())
        testing.assert_parity(torch.sin, torch.ones(2))
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True).split() == ["3.0", "3.0"]


@pytest.mark.xla
def test_it_catches_three_real_differences():
    elu = failure("xla", F.elu, torch.tensor([-2.0]))
    assert "xla differs from cpu in the gradient of args[0]" in elu
    assert "xla is further from the truth" in elu
    norm = failure("xla", lambda x: F.layer_norm(x, [3]), torch.tensor([3000.0, 3001.0, 3002.0]))
    assert "in the output" in norm
    assert "xla gives nan" in norm
    assert "cpu gives 16777217 and xla gives 16777216" in failure("xla", lambda x: x // 1, torch.tensor([16777217]))


@on_each_device
class TestWhatFails:
    def test_a_wrong_value_with_its_place_and_size(self, backend):
        bump = torch.zeros(2, 3)
        bump[1, 2] = 0.25
        message = failure(backend, planted(lambda x: x, lambda x: x + bump.to(x.device)), torch.ones(2, 3))
        assert f"1 of 6 elements differ. At [1, 2], cpu gives 1 and {backend} gives 1.25: off by 0.25" in message

    @pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.25)])
    def test_a_wrong_gradient_unless_gradients_are_off(self, backend, dtype, factor):
        fn, x = planted(lambda x: x, with_gradient_times(factor)), torch.randn(5, dtype=dtype)
        with torch.no_grad():
            assert "the gradient of args[0]" in failure(backend, fn, x)
        assert_parity(fn, x, backends=backend, grad=False)

    def test_a_wrong_gradient_that_a_plain_sum_would_hide(self, backend):
        fn = planted(lambda x: x.softmax(0), lambda x: with_gradient_times(2)(x).softmax(0))
        assert "the gradient of args[0]" in failure(backend, fn, torch.randn(5))

    def test_a_lost_gradient(self, backend):
        assert f"None on {backend}" in failure(backend, planted(torch.sin, lambda x: x.sin().detach()), torch.ones(2))

    def test_a_gradient_that_breaks_a_tie_in_another_way(self, backend):
        fn = planted(lambda x: x.amax(0), lambda x: x[0])
        assert "the gradient of args[0]" in failure(backend, fn, torch.ones(2))

    def test_a_wrong_dtype_shape_or_nest(self, backend):
        def message(on_device):
            return failure(backend, planted(lambda x: {"a": x}, on_device), torch.ones(2))

        assert f"torch.float32 on cpu and torch.bfloat16 on {backend}" in message(lambda x: {"a": x.bfloat16()})
        assert "Its shape is" in message(lambda x: {"a": x[None]})
        assert f"the output['a']. {backend} has nothing there" in message(lambda x: {"b": x})
        assert "the output['b']. cpu has nothing there" in message(lambda x: {"a": x, "b": x})

    @pytest.mark.parametrize("read", [lambda x: x.item(), lambda x: x.cpu().numpy(), lambda x: str(x.item())])
    def test_values_that_are_not_tensors(self, backend, read):
        assert "the output" in failure(backend, planted(read, lambda x: read(x + 1)), torch.ones(1), grad=False)
        assert_parity(read, torch.ones(1), backends=backend, grad=False)

    @pytest.mark.parametrize(
        ("wrap", "where"),
        [
            (lambda x: Normal(x, 1.0), "the output.loc"),
            (lambda x: {"policy": Independent(Normal(x, 1.0), 1)}, "the output['policy'].base_dist.loc"),
            (lambda x: LogNormal(x, 1.0), "the output.base_dist.loc"),
            (lambda x: Holder(x), "the output.value"),
            (lambda x: PackedSequence(x, torch.tensor([2])), "the output.data"),
        ],
    )
    def test_the_contents_of_an_object(self, backend, wrap, where):
        assert f"in {where}." in failure(backend, planted(wrap, lambda x: wrap(x + 100)), torch.ones(2))
        fn = planted(wrap, lambda x: wrap(with_gradient_times(2)(x)))
        assert "the gradient of args[0]" in failure(backend, fn, torch.ones(2))
        assert_parity(wrap, torch.ones(2), backends=backend)

    def test_an_object_of_another_class(self, backend):
        fn = planted(lambda x: Normal(x, 1.0), lambda x: Laplace(x, 1.0))
        assert "the type of the output" in failure(backend, fn, torch.ones(2))

    @pytest.mark.parametrize("wrap", [lambda x: (row for row in x), lambda x: [lambda: x]])
    def test_an_output_that_cannot_be_compared(self, backend, wrap):
        with pytest.raises(TypeError, match=r"the output.* is a (generator|function), which can't be compared"):
            assert_parity(wrap, torch.ones(2), backends=backend)

    def test_a_tensor_that_stays_on_the_cpu(self, backend):
        class Shifted(nn.Module):
            def __init__(self):
                super().__init__()
                self.shift = torch.ones(2)

            def forward(self, x):
                return x + self.shift

        message = failure(backend, nn.Sequential(Shifted()), torch.ones(2))
        assert f"{backend} raises where cpu does not" in message
        assert backend != "xla" or "Sequential.0.shift is a plain attribute" in message
        assert f"{backend} raises" in failure(backend, lambda x: x * torch.arange(2), torch.ones(2))
        assert_parity(lambda x: x * torch.tensor(2.0) + x[torch.tensor([1, 0])], torch.ones(2), backends=backend)

    def test_an_input_changed_in_place(self, backend):
        fn = planted(lambda x: x.add_(1) * 0, lambda x: x * 0)
        assert "args[0] after the call" in failure(backend, fn, torch.ones(2))

    def test_an_exception_on_the_device_only(self, backend):
        message = failure(backend, lambda x: x.numpy(), torch.ones(2), grad=False)
        assert f"{backend} raises where cpu does not: TypeError" in message
        with pytest.raises(ZeroDivisionError):
            assert_parity(lambda x: 1 / 0, torch.ones(2), backends=backend)

    def test_the_one_bad_layer_of_twenty(self, backend):
        message = failure(backend, Deep(Planted(lambda x: x * 1.01)), torch.randn(4, 8))
        assert "The first submodule that differs is layers.13 (Planted), in its output" in message

    def test_the_one_layer_of_twenty_with_a_bad_gradient(self, backend):
        message = failure(backend, Deep(Planted(with_gradient_times(1.01))), torch.randn(4, 8))
        assert "The first submodule that differs is layers.13 (Planted), in the gradient of its input" in message

    def test_a_buffer_of_a_module_among_the_arguments(self, backend):
        class Counter(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("calls", torch.zeros(()))

            def forward(self, x):
                self.calls = self.calls + (1 if x.is_cpu else 2)
                return x

        message = failure(backend, lambda model, x: model(x), nn.Sequential(Counter()), torch.ones(2))
        assert "args[0].0.calls after the call" in message
        assert "args[0].0 (Counter), in its buffers['calls']" in message

    def test_the_cpu_is_blamed_when_it_is_the_one_that_overflows(self, backend):
        fn = planted(lambda x: x.exp().log(), lambda x: x)
        assert "cpu is further from the truth" in failure(backend, fn, torch.tensor([100.0]))

    def test_dropout_is_explained(self, backend):
        assert "Call .eval()" in failure(backend, nn.Dropout(), torch.ones(64))

    def test_a_call_with_no_tensor_is_refused(self, backend):
        with pytest.raises(ValueError, match="nothing would run on a device"):
            assert_parity(lambda: torch.ones(2), backends=backend)


@on_each_device
class TestWhatPasses:
    def test_cancellation_that_the_cpu_gets_right_by_luck(self, backend):
        fn, x = planted(lambda x: x[0] + x[2] + x[1], lambda x: x[0] + x[1] + x[2]), torch.tensor([1e8, 1.0, -1e8])
        assert_parity(fn, x, backends=backend)
        assert "cpu gives 1 and" in failure(backend, fn, x, rtol=1e-5)

    def test_a_device_that_rounds_less_than_the_cpu(self, backend):
        assert_parity(planted(lambda x: x + 1e8 - 1e8, lambda x: x), torch.ones(1), backends=backend)

    def test_a_gradient_whose_large_terms_cancel(self, backend):
        assert_parity(F.normalize, torch.tensor([[1e-4]]), backends=backend)

    def test_an_ill_conditioned_product(self, backend):
        a = torch.randn(16, 256) * 1000
        b = torch.linalg.svd(a).Vh[16:].T
        assert_parity(torch.matmul, a, b, backends=backend)

    def test_a_tolerance_that_was_passed(self, backend):
        assert_parity(planted(lambda x: x, lambda x: x * 1.01), torch.ones(2), backends=backend, rtol=0.02)

    def test_twenty_healthy_layers(self, backend):
        assert_parity(Deep(nn.Identity()), torch.randn(4, 8), backends=backend)

    def test_nests_keywords_methods_and_tied_weights(self, backend):
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
                self.head.weight = self.embed.weight

            def score(self, batch, *, scale):
                assert self.head.weight is self.embed.weight
                return {"logits": self.head(self.embed(batch.ids)) * scale, "name": batch.name, "cache": object()}

        batch = collections.namedtuple("Batch", "ids name")(torch.tensor([0, 4]), "first")
        assert_parity(Tied().score, batch, kwargs={"scale": torch.ones(1, requires_grad=True) * 2}, backends=backend)

    def test_tf32_is_off_for_the_call_only(self, backend):
        def allowed(x):
            assert not torch.backends.cudnn.allow_tf32
            return x

        assert_parity(allowed, torch.ones(2), backends=backend)
        assert torch.backends.cudnn.allow_tf32

    def test_noise_drawn_on_the_cpu(self, backend):
        assert_parity(lambda x: x + torch.randn(3).to(x.device), torch.ones(3), backends=backend)

    def test_the_callers_objects_are_left_alone(self, backend):
        model, x = (
            nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(2, momentum=0.0)),
            torch.tensor([[-1.0, 2.0], [3.0, -4.0]]),
        )
        before = torch.get_rng_state()
        assert_parity(model, x, backends=backend)
        assert x.tolist() == [[-1.0, 2.0], [3.0, -4.0]]
        assert not x.requires_grad
        assert model[1].weight.is_cpu
        assert model[1].weight.grad is None
        assert model[1].num_batches_tracked == 0
        assert torch.equal(torch.get_rng_state(), before)


def test_max_compiles_tells_an_eager_loop_from_a_compiled_one():
    def double(x):
        return x * 2

    compiled = torch.compile(double, backend="eager", dynamic=False)
    with max_compiles(0):
        double(torch.ones(3))
    with pytest.raises(AssertionError, match="compiled 2 graphs, and the limit is 1"), max_compiles(1):
        compiled(torch.ones(3))
        compiled(torch.ones(4))
    with max_compiles(0):
        compiled(torch.ones(3))


@pytest.mark.xla
def test_max_compiles_tells_a_steady_shape_from_a_changing_one():
    def run(lengths):
        return [torch.ones(length).to(testing.device("xla")).cumsum(0).sum().item() for length in lengths]

    with max_compiles(1):
        assert run([101] * 3) == [5151] * 3
    with pytest.raises(AssertionError, match="compiled 3 graphs, and the limit is 2"), max_compiles(2):
        run([102, 103, 104])


@pytest.mark.xla
@pytest.mark.parametrize("keep", [True, False])
def test_max_compiles_does_not_pass_on_results_that_nobody_reads(keep):
    device, kept = testing.device("xla"), []
    with pytest.raises(AssertionError, match=r"ran no graph.*mark_step"), max_compiles(2):
        for length in range(1, 9):
            result = torch.ones(length).to(device).sin()
            kept += [result] * keep
    with max_compiles(0):
        assert torch.ones(3).to(device).detach().cpu().tolist() == [1, 1, 1]
