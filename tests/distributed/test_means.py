"""`backward(loss)` with no arguments gives one device's gradient, or raises."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import devshim

from support.one_device import Plain, Ranked, assert_equals_one_device, gradients
from support.worlds import on

LENGTH, CLASSES = 5, 4


class Step:
    """A language model's outputs. The later samples have fewer labels, and the last two have none."""

    def __init__(self, api, size, lengths=None):
        self.model = api.replicate(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, CLASSES)))
        self.learned = api.replicate(nn.Parameter(torch.tensor([0.3, -0.2])))
        lengths = torch.tensor(lengths or [max(0, min(LENGTH, size - 2 - index)) for index in range(size)])
        mask = torch.arange(LENGTH) < lengths[:, None]
        batch = torch.randn(size, LENGTH, 3), torch.randint(CLASSES, (size, LENGTH)), torch.rand(size, LENGTH, CLASSES)
        x, self.classes, self.target, self.mask = api.share((*batch, mask))
        self.x, self.gather, self.whole_size = x, api.gather, size
        self.out = self.model(x)
        self.labels = self.classes.masked_fill(~self.mask, -100)
        self.each = (self.out - self.target).square().sum(2)
        self.class_weights = torch.tensor([0.1, 1.0, 3.0, 0.0]).to(x.device)

    def tokens(self, **options):
        return F.cross_entropy(self.out.flatten(0, 1), self.labels.flatten(), **options)

    def masked(self):
        return (self.each * self.mask).sum() / self.mask.sum()

    def penalty(self):
        return sum(parameter.square().sum() for parameter in self.model.parameters())

    def results(self):
        return [*gradients(self.model), self.learned.grad]


def dice(out, target, dims):
    return (1 - 2 * (out.sigmoid() * target).sum(dims) / (out.sigmoid() + target).sum(dims)).mean()


def of_each_sample(s, loss_of):
    """Each sample has another length, and none is empty."""
    lengths = (s.mask.sum(1).clamp(max=LENGTH - 1) + 1).tolist()
    return [loss_of(index, length) for index, length in enumerate(lengths)]


def by_expert(s, loss_of):
    routes = [s.classes[:, 0] == expert for expert in range(CLASSES)]
    return sum(loss_of(s.each[route]) for route in routes if route.any()) / len(s.x)


EXACT = {
    "ignore_index": lambda s: s.tokens(),
    "shifted labels": lambda s: F.cross_entropy(s.out[:, :-1].transpose(1, 2), s.labels[:, 1:]),
    "class weights": lambda s: s.tokens(weight=s.class_weights),
    "label smoothing": lambda s: s.tokens(label_smoothing=0.2),
    "smoothing and class weights": lambda s: s.tokens(label_smoothing=0.2, weight=s.class_weights),
    "probabilities": lambda s: F.cross_entropy(s.out[:, 0], s.target[:, 0]),
    "masked mean": lambda s: s.masked(),
    "a divisor that is a number": lambda s: s.tokens(reduction="sum") / int(s.mask.sum()),
    "a divisor beneath the sum": lambda s: (s.each * s.mask / s.mask.sum()).sum(),
    "a ratio of means": lambda s: (s.each * s.mask).mean() / s.mask.float().mean(),
    "a mean times its count": lambda s: (s.each * s.mask).mean() * s.mask.numel() / s.mask.sum(),
    "a mean for each position": lambda s: ((s.each * s.mask)[:, :2].sum(0) / s.mask[:, :2].sum(0)).mean(),
    "a mean for each sample": lambda s: ((s.each * s.mask).sum(1) / (s.mask.sum(1) + 1)).mean(),
    "selected rows": lambda s: F.mse_loss(s.out[s.mask], s.target[s.mask]),
    "norms of selected rows": lambda s: s.out[s.mask].square().sum(1).sqrt().mean(),
    "binary cross-entropy": lambda s: F.binary_cross_entropy_with_logits(s.out[s.mask], s.target[s.mask]),
    "huber and l1": lambda s: F.huber_loss(s.out, s.target) - 0.5 * F.l1_loss(s.out[s.mask], s.target[s.mask]),
    "batchmean": lambda s: F.kl_div(s.out.log_softmax(2), s.target, reduction="batchmean"),
    "sum over len": lambda s: s.each.sum() / len(s.x),
    "squared norm": lambda s: (s.out - s.target).norm() ** 2 / len(s.x),
    "dot": lambda s: torch.dot(s.each.flatten(), s.mask.flatten().float()) / s.mask.sum(),
    "constants": lambda s: 3 - (-s.tokens() * 0.5 / 4).double(),
    "several terms": lambda s: s.tokens() + 0.3 * s.masked() - s.each.mean() + 0.01 * s.penalty(),
    "a mean of two terms": lambda s: (s.tokens() + s.each.mean()) / 2,
    "a mean of stacked terms": lambda s: torch.stack([s.tokens(), s.each.mean()]).mean(),
    "a sum of stacked terms": lambda s: torch.stack([s.tokens(), s.masked(), s.each.mean()]).sum(),
    "joined terms": lambda s: torch.cat([s.tokens()[None], s.each.mean()[None]]).mean(),
    "a term twice": lambda s: (lambda term: term + 0.5 * term + s.each.mean())(s.tokens()),
    "a mean of one number": lambda s: s.tokens().mean().sum(),
    "means of features": lambda s: s.each.mean(0).sum(),
    "time-major": lambda s: s.each.T.mean(1).sum() + (s.each.T.sum(0) / (s.mask.sum(1) + 1)).mean(),
    "learned factors": lambda s: s.learned[0].exp() * s.tokens() + s.each.mean() / s.learned[1].exp() + s.learned.sum(),
    "one factor for two terms": lambda s: s.learned[0] * (s.each.mean() + s.out.abs().mean() + s.model[0].bias.mean()),
    "a vector of factors": lambda s: (s.learned.exp() * torch.stack([s.each.mean(), s.out.mean()]) + s.learned).sum(),
    "the norm of the weights": lambda s: s.tokens() + s.model[0].weight.norm() + s.penalty().sqrt(),
    "a gathered term": lambda s: s.tokens() + s.gather(s.each).mean().sqrt() + s.gather(s.each).sum(),
    "dice of each sample": lambda s: dice(s.out, s.target, (1, 2)),
    "gathered dice": lambda s: s.tokens() + dice(*s.gather((s.out, s.target)), (0, 1)),
    "a loop over samples": lambda s: torch.stack(of_each_sample(s, lambda i, n: s.each[i, :n].mean())).mean(),
    "a loop of forward passes": lambda s: (
        sum(of_each_sample(s, lambda i, n: s.model(s.x[i, None, :n]).square().mean())) / len(s.x)
    ),
    "a loop of roots": lambda s: sum(of_each_sample(s, lambda i, n: s.each[i, :n].mean().sqrt())) / len(s.x),
    "experts' sums": lambda s: by_expert(s, torch.sum),
    "experts' means": lambda s: by_expert(s, lambda rows: rows.mean() * len(rows)),
    "a guard against no labels": lambda s: s.tokens() + s.penalty() if s.mask.any() else torch.zeros(()),
    "nan_to_num": lambda s: s.tokens().nan_to_num(),
}
ON_XLA = ["class weights", "smoothing and class weights", "several terms", "learned factors", "squared norm"]

REFUSED = {
    "a sum": (lambda s: s.tokens(reduction="sum"), '"sum"'),
    "a VAE's two sums": (lambda s: s.each.sum() - 0.5 * s.out.exp().sum(), '"sum"'),
    "a sum and a penalty": (lambda s: s.each.sum() + s.model[0].weight.abs().mean(), '"sum"'),
    "a sum of the samples' means": (lambda s: s.each.mean(1).sum(), '"sum"'),
    "halves": (lambda s: (s.each / 2).sum(), '"sum"'),
    "over the whole batch's size": (lambda s: s.each.sum() / s.whole_size, '"sum"'),
    "rmse": (lambda s: s.each.mean().sqrt(), "gather"),
    "a norm": (lambda s: (s.out - s.target).norm(), "gather"),
    "cross-entropy and dice": (lambda s: s.tokens() + dice(s.out, s.target, (0, 1, 2)), "gather"),
    "dice of each class": (lambda s: dice(s.out, s.target, (0, 1)), "gather"),
    "half of each": (lambda s: (s.tokens() + dice(s.out, s.target, (0, 1, 2))) / 2, "gather"),
    "a product of means": (lambda s: s.tokens() * s.each.mean(), "gather"),
    "a clamped mean": (lambda s: s.each.mean().clamp(min=0.1), "gather"),
    "feature matching": (lambda s: F.mse_loss(s.out.mean(0), s.target.mean(0)), "gather"),
    "the spread of features": (lambda s: (1 - s.each.std(0)).relu().mean(), "gather"),
    "a shared factor": (lambda s: s.learned[0] * (s.tokens() + s.each.mean()), "Multiply each"),
    "a term on some ranks": (lambda s: s.each.mean() + (s.tokens() if s.mask.any() else 0), "every term on every rank"),
}


def case(api, loss_of, size, lengths=None):
    step = Step(api, size, lengths)
    api.backward(loss_of(step))
    return step.results()


# On three ranks these give unequal shares, equal ones, and shares of 2, 1 and 1.
@on("cpu3 cuda3")
@pytest.mark.parametrize("size", [7, 6, 4])
@pytest.mark.parametrize("name", EXACT)
def test_exact(ranks, name, size):
    assert_equals_one_device(ranks, case, EXACT[name], size)


@on("xla2")
@pytest.mark.parametrize("name", ON_XLA)
def test_exact_on_xla(ranks, name):
    assert_equals_one_device(ranks, case, EXACT[name], 5)


@on("cpu3")
def test_a_gathered_term_with_as_many_classes_as_one_rank_has_samples(ranks):
    assert_equals_one_device(ranks, case, EXACT["gathered dice"], 3 * CLASSES - 2)


@on("cpu2 cpu8")
def test_a_causal_language_models_loss(ranks):
    assert_equals_one_device(ranks, case, EXACT["shifted labels"], 8, [2, 5] * 3 + [0, 1])


@on("cpu3 cuda3")
@pytest.mark.parametrize("name", ["several terms", "learned factors", "smoothing and class weights"])
def test_a_sharded_model(ranks, name):
    class Sharded(Ranked):
        @staticmethod
        def replicate(model):
            return devshim.shard(model) if isinstance(model, nn.Module) else devshim.replicate(model)

    def sharded_case(api):
        step = Step(api if api is Plain else Sharded, 7)
        step.penalty = lambda: step.learned.square().sum()
        api.backward(EXACT[name](step))
        return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in step.results()]

    assert_equals_one_device(ranks, sharded_case)


@on("cpu3 cuda3")
@pytest.mark.parametrize("size", [7, 6])
@pytest.mark.parametrize("name", REFUSED)
def test_refused(ranks, name, size):
    loss_of, cure = REFUSED[name]
    assert cure in ranks.errors(devshim.DevshimError, lambda _: case(Ranked, loss_of, size))


@on("cpu8")
def test_a_refusal_reaches_every_rank_of_a_large_world(ranks):
    assert "gather" in ranks.errors(devshim.DevshimError, lambda _: case(Ranked, REFUSED["rmse"][0], 9))


@on("cpu2")  # The other tests that compile have paid for the compiler's import there.
def test_a_compiled_loss_is_weighted_by_samples(ranks):
    def loss_of(step):
        compile_ = (lambda function, **_: function) if step.gather is Plain.gather else torch.compile
        return compile_(lambda each: each.mean(), backend="aot_eager")(step.each) / 2 + step.tokens()

    assert_equals_one_device(ranks, case, loss_of, 7)


@on("cpu2")
def test_a_reward_is_not_taken_for_a_denominator(ranks):
    def work(rank):
        weight = devshim.replicate(nn.Parameter(torch.ones(1)))
        devshim.backward((weight * torch.ones(3)).mean() * [1.0, 9.0][rank])
        return weight.grad.item()

    assert ranks.run(work) == [5, 5]


@on("cpu2")
def test_a_count_that_later_equals_the_batchs_size_is_no_fault(ranks):
    def work(rank):
        weight = devshim.replicate(nn.Parameter(torch.ones(1)))
        for count in (3, 4):
            devshim.split(torch.ones(4))
            devshim.backward((weight * torch.ones(count)).sum() / count)
        return weight.grad.item()

    assert ranks.run(work) == [2, 2]


@on("cpu2")
def test_an_accepted_mean_does_not_hide_a_later_sum_over_the_whole_batchs_size(ranks):
    def work(rank):
        weight, x = devshim.replicate(nn.Parameter(torch.ones(1))), devshim.split(torch.ones(4))
        devshim.backward((weight * x).sum() / len(x))
        devshim.backward((weight * x).sum() / 4)

    assert "size of the whole batch" in ranks.errors(devshim.DevshimError, work)


SCALED = ["times", "over", "negated", "learned", "plus"]
terms = st.tuples(
    st.sampled_from([name for name in EXACT if "guard" not in name]) | st.sampled_from(["rmse", "dice of each class"]),
    st.lists(st.tuples(st.sampled_from(SCALED), st.sampled_from([0.5, 1, 2, 3])), max_size=2),
)


def random_loss(step, chosen, joined):
    values = []
    for name, changes in chosen:
        value = (EXACT[name] if name in EXACT else REFUSED[name][0])(step).float()
        for change, number in changes:
            factors = {"times": number, "negated": -1, "learned": step.learned[0]}
            value = (
                value * factors[change] if change in factors else value / number if change == "over" else value + number
            )
        values.append(value)
    if joined == "added":
        return sum(values)
    return torch.stack(values).mean() if joined == "stacked" else sum(values) / len(values)


@on("cpu3")
@given(
    chosen=st.lists(terms, min_size=1, max_size=3),
    joined=st.sampled_from(["added", "stacked", "averaged"]),
    lengths=st.lists(st.integers(0, LENGTH), min_size=3, max_size=10).filter(lambda lengths: max(lengths) > 1),
)
@example(chosen=[("a loop of forward passes", [])], joined="added", lengths=[0, 0, 2])
@example(chosen=[("masked mean", [])] * 3, joined="stacked", lengths=[0, 0, 2])
def test_a_random_loss_is_exact_or_raises(ranks, chosen, joined, lengths):
    def run(api):
        torch.manual_seed(0)
        return case(api, lambda step: random_loss(step, chosen, joined), len(lengths), lengths)

    expected = run(Plain)
    if not all(grad is None or grad.isfinite().all() for grad in expected):
        return
    outcomes = ranks.outcomes(lambda _: run(Ranked))
    if any(isinstance(outcome, Exception) for outcome in outcomes):
        assert all(type(outcome) is devshim.DevshimError for outcome in outcomes), outcomes
        may_raise = any(name in REFUSED or "learned" in dict(changes) for name, changes in chosen)
        may_raise |= "size of the whole batch" in str(outcomes[0]) and "a divisor that is a number" in dict(chosen)
        assert may_raise or len(lengths) == 3, outcomes[0]  # With one sample on each rank, sizes tell nothing.
    else:
        torch.testing.assert_close(outcomes, [expected] * 3, rtol=1e-4, atol=1e-4)
