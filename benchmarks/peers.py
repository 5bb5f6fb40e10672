"""How far one language-model script ends from its one-device result, on two ranks with devshim, Accelerate and Fabric.

The data is in a fixed order, and the peers get half the batch for each process, so that all have the same global
batches. Each peer runs as its basic port, and with two changes that bring it closer:

- `no_repeats`: its loader doesn't repeat samples to make the ranks' last batches equal.
- `by_tokens`: the script sums its loss, and divides that by all ranks' tokens.
"""

import itertools
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devshim

RANKS, BATCH_SIZE, EPOCHS = 2, 16, 3
VOCABULARY, MAX_LENGTH, WIDTH, IGNORED = 32, 24, 32, -100


def sequences(count, seed):
    """Walks over the vocabulary, of unequal lengths. The labels of their padding are ignored."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, 4, (count, MAX_LENGTH + 1), generator=generator).cumsum(1) % VOCABULARY
    is_padding = torch.arange(MAX_LENGTH) >= torch.randint(2, MAX_LENGTH + 1, (count, 1), generator=generator)
    return TensorDataset(tokens[:, :-1].masked_fill(is_padding, 0), tokens[:, 1:].masked_fill(is_padding, IGNORED))


TRAIN_SET, TEST_SET = sequences(203, seed=0), sequences(43, seed=1)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(MAX_LENGTH, WIDTH)
        # The keys' bias has no gradient but for rounding, which Adam would scale up to whole steps in any library.
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, "gelu", batch_first=True, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(MAX_LENGTH)
        return self.head(self.layer(self.tokens(x) + self.positions.weight, mask)).transpose(1, 2)


def new_model():
    torch.manual_seed(0)
    return LanguageModel()


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def train(model, optimizer, batches, backward, loss_function=F.cross_entropy):
    for _ in range(EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            backward(loss_function(model(x), y))
            optimizer.step()


@torch.no_grad()
def summed_losses(model, batches):
    """For each batch, a row for each sequence: its summed loss, and its number of labels."""
    for x, y in batches:
        yield torch.stack([F.cross_entropy(model(x), y, reduction="none").sum(1), (y != IGNORED).sum(1)], 1).double()


def mean_loss(rows, sum_over_ranks=lambda totals: totals):
    loss, num_labels = sum_over_ranks(torch.cat(list(rows)).sum(0))
    return (loss / num_labels).item()


def loss_by_tokens(sum_over_ranks):
    """DDP averages the ranks' gradients, which the factor undoes."""

    def loss_function(logits, y):
        return F.cross_entropy(logits, y, reduction="sum") * RANKS / sum_over_ranks((y != IGNORED).sum())

    return loss_function


def on_one_device():
    model = new_model()
    train(model, new_optimizer(model), DataLoader(TRAIN_SET, BATCH_SIZE), torch.Tensor.backward)
    return model.state_dict(), mean_loss(summed_losses(model, DataLoader(TEST_SET, BATCH_SIZE)))


def with_devshim():
    model = devshim.replicate(new_model())
    batches, test_batches = (devshim.loader(DataLoader(data, BATCH_SIZE)) for data in (TRAIN_SET, TEST_SET))
    train(model, new_optimizer(model), batches, devshim.backward)
    return model.state_dict(), mean_loss(map(devshim.gather, summed_losses(model, test_batches)))


def with_accelerate(no_repeats, by_tokens):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(even_batches=not no_repeats))
    assert accelerator.num_processes == RANKS
    model = new_model()
    loaders = [DataLoader(data, BATCH_SIZE // RANKS) for data in (TRAIN_SET, TEST_SET)]
    wrapped, optimizer, batches, test_batches = accelerator.prepare(model, new_optimizer(model), *loaders)
    loss_function = loss_by_tokens(accelerator.reduce) if by_tokens else F.cross_entropy
    train(wrapped, optimizer, batches, accelerator.backward, loss_function)
    rows = summed_losses(wrapped, test_batches)
    if no_repeats:  # gather_for_metrics needs equal shapes.
        return model.state_dict(), mean_loss(rows, accelerator.reduce)
    return model.state_dict(), mean_loss(map(accelerator.gather_for_metrics, rows))


def with_fabric(no_repeats, by_tokens):
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import TorchElasticEnvironment

    def sum_over_ranks(value):
        return fabric.all_reduce(value, reduce_op="sum")

    def loader(data):
        sampler = range(fabric.global_rank, len(data), RANKS) if no_repeats else None
        plain = DataLoader(data, BATCH_SIZE // RANKS, sampler=sampler)
        return fabric.setup_dataloaders(plain, use_distributed_sampler=not no_repeats)

    fabric = Fabric(accelerator="cpu", devices=RANKS, strategy="ddp", plugins=[TorchElasticEnvironment()])
    fabric.launch()
    model = new_model()
    wrapped, optimizer = fabric.setup(model, new_optimizer(model))
    loss_function = loss_by_tokens(sum_over_ranks) if by_tokens else F.cross_entropy
    train(wrapped, optimizer, loader(TRAIN_SET), fabric.backward, loss_function)
    return model.state_dict(), mean_loss(summed_losses(wrapped, loader(TEST_SET)), sum_over_ranks)


def run_peer(_, name, port):
    # The ranks have their process group already, so nothing connects to this address.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GROUP_RANK="0")
    return {
        name + ", no repeated samples" * no_repeats + ", loss divided by hand" * by_tokens: port(no_repeats, by_tokens)
        for by_tokens, no_repeats in itertools.product([False, True], repeat=2)
    }


def measure():
    """For each port: its weights' largest difference from one device's, its test loss, and that loss's difference."""
    results = {"one device": on_one_device()}
    results["devshim"] = devshim.spawn(lambda _: with_devshim(), nprocs=RANKS, backend="cpu")[0]
    for peer in (("Accelerate", with_accelerate), ("Fabric", with_fabric)):
        results |= devshim.spawn(run_peer, peer, nprocs=RANKS, backend="cpu")[0]
    plain_weights, plain_loss = results["one device"]
    return {
        name: (max((weights[key] - plain_weights[key]).abs().max().item() for key in weights), loss, loss - plain_loss)
        for name, (weights, loss) in results.items()
    }


def peers():
    rows = measure()
    print("\n| port | largest difference in a weight | evaluation loss | its difference |\n|---|---|---|---|")
    for name, (weight_difference, loss, loss_difference) in rows.items():
        print(f"| {name} | {weight_difference:.1e} | {loss:.6f} | {abs(loss_difference):.1e} |")
