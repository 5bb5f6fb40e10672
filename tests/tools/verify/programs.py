"""Training programs for `verify`. Each is correct, unless its `fault` names the mistake to make."""

import json
import logging
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

import devshim


def make_data(size=100):
    generator = torch.Generator().manual_seed(size)
    x = torch.randn(size, 6, generator=generator)
    return x, (x[:, :3] + torch.randn(size, 3, generator=generator)).argmax(1)


def make_model(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.ReLU(), nn.Linear(8, 3))


def make_batches(size=100, batch_size=16, **options):
    return devshim.loader(DataLoader(TensorDataset(*make_data(size)), batch_size, shuffle=True), **options)


@torch.no_grad()
def evaluate(model, batches, on_all_ranks=True):
    model.eval()
    total = count = 0
    for x, y in batches:
        total += F.cross_entropy(model(x), y, reduction="sum").item()
        count += len(y)
    model.train()
    if on_all_ranks:
        total, count = devshim.reduce((total, count), "sum")
    return total / count


def classifier(rank, fault=None, batch_size=16, num_samples=100):
    devshim.seed(0)
    model = make_model()
    model = devshim.to_device(model) if fault == "not replicated" else devshim.replicate(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01 * (devshim.world_size() if fault == "scaled rate" else 1))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)
    batches = make_batches(num_samples, batch_size, shard=False if fault == "shard=False" else None)
    if fault == "not sharded":
        batches = DataLoader(TensorDataset(*make_data()), 16, shuffle=True)
    test_batches = make_batches(33)  # Its last batch has fewer samples than there are ranks.
    for epoch in range(100):
        started_at = time.perf_counter()
        for x, y in devshim.progress(batches):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y, reduction="sum" if fault == "summed loss" else "mean")
            if fault in ("never reduced", "mean of means", "early clipping", "summed loss", "not replicated"):
                loss.backward()
                if fault == "early clipping":
                    nn.utils.clip_grad_norm_(model.parameters(), 100.0)
                if fault != "never reduced":
                    devshim.reduce_gradients(model, weight=1 if fault == "mean of means" else None)
            else:
                devshim.backward(loss)
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
        metric, local_metric = evaluate(model, test_batches), evaluate(model, test_batches, on_all_ranks=False)
        seconds = time.perf_counter() - started_at
        shown = local_metric if fault == "local metric" else metric
        devshim.print(
            f"epoch {epoch} on {devshim.world_size()}: loss {shown:.4f} [{seconds:.4f}] {1 / seconds:.0f} it/s"
        )
        if fault == "overwritten line" and devshim.is_main():
            print(f"\rloss {local_metric:.4f}", end="")
        plateau.step(local_metric if fault == "local scheduler" else metric)
        if fault == "early stop" and devshim.broadcast(abs(local_metric - metric) > 1e-4):
            break
        if fault == "one rank stops" and rank == 1:
            break
        if fault == "crash" and rank == 1:
            raise KeyError("no such class")
        while fault == "hang" and devshim.world_size() > 1:
            time.sleep(1)


class Augmented(Dataset):
    def __init__(self, generator=None):
        self.x, self.y = make_data()
        self.generator = generator

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        import numpy as np

        own = self.generator.normal() if self.generator else 0
        noise = torch.randn(6) + random.random() + float(np.random.rand()) + float(own)
        return self.x[index] + 0.1 * noise, self.y[index]


def noisy(rank, fault=None):
    """Has every kind of randomness, batch normalisation, autocast, activation checkpointing and a log."""
    import numpy as np

    devshim.seed(0)
    if fault != "same NumPy seed":
        np.random.seed(rank)
    if fault == "same torch seed":
        torch.manual_seed(0)
    logging.basicConfig(level=logging.INFO)
    dataset = Augmented({"same dataset seed": np.random.default_rng(0), "own": np.random.default_rng(rank)}.get(fault))
    layers = nn.BatchNorm1d(8), nn.Dropout(0.3)
    model = devshim.replicate(make_model(*layers), sync_batchnorm=fault != "unsynchronised")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def forward(x):
        return model(x + 0.1 * torch.randn_like(x))

    drop_last = fault == "unsynchronised"  # The last batch would give a rank one sample, which is too few for that.
    for _ in range(10):
        for x, y in devshim.loader(DataLoader(dataset, 16, shuffle=True, num_workers=1, drop_last=drop_last)):
            x = x + devshim.to_device(torch.tensor(np.random.normal(0, 0.1, x.shape), dtype=torch.float32))
            with devshim.autocast():
                loss = F.cross_entropy(checkpoint(forward, x, use_reentrant=False), y)
            optimizer.zero_grad()
            devshim.backward(loss, weight=1 if fault == "mean of means" else None)
            optimizer.step()
            shown = loss.item() if fault == "local metric" else devshim.reduce(loss.item(), weight=len(y))
            logging.info("loss %.5f", shown)


def mixup(rank, fault=None):
    import numpy as np

    devshim.seed(0)
    generator = torch.Generator().manual_seed(0)
    model = devshim.replicate(make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = make_batches()
    for _ in range(10):
        for x, y in batches:
            share = np.random.beta(1, 1)
            if fault is None:
                all_x, all_y = devshim.gather((x, y))
                order = torch.randperm(len(all_x), generator=generator)
                other_x, other_y = devshim.split((all_x[order], all_y[order]))
            else:
                order = torch.randperm(len(x)) if fault == "randperm" else torch.arange(len(x)).flip(0)
                other_x, other_y = x[order], y[order]
            logits = model(share * x + (1 - share) * other_x)
            optimizer.zero_grad()
            devshim.backward(share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, other_y))
            optimizer.step()


def gan(rank, fault=None):
    devshim.seed(0)
    generator = devshim.replicate(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 6)))
    critic = devshim.replicate(make_model(nn.BatchNorm1d(8)))
    generator_optimizer, critic_optimizer = (torch.optim.Adam(m.parameters(), 0.01) for m in (generator, critic))
    fixed_noise = torch.randn(5, 4, device=devshim.device())
    batches = make_batches()
    for _ in range(10):
        for x, _ in batches:
            fake = generator(torch.randn(len(x), 4, device=x.device))
            critic_optimizer.zero_grad()
            devshim.backward(F.softplus(-critic(x)).mean())
            devshim.backward(F.softplus(critic(fake.detach())).mean())
            critic_optimizer.step()
            generator_optimizer.zero_grad()
            loss = F.softplus(-critic(fake)).mean()
            loss.backward() if fault == "never reduced" else devshim.backward(loss)
            generator_optimizer.step()
        if devshim.is_main():
            with devshim.solo(), torch.no_grad():
                generator(fixed_noise)


def accumulating(rank):
    devshim.seed(0)
    model = devshim.replicate(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    batches = make_batches(240, 8)
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    devshim.load("run.pt", into=state, missing_ok=True)
    for _ in range(batches.epoch, 10):
        for x, y in batches:
            is_last = (batches.step + 1) % 5 == 0
            devshim.backward(F.cross_entropy(model(x), y) / 5, sync=is_last)
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
        devshim.save(state, "run.pt")


def without_loader(rank, draw, fault=None):
    """Draws random indices for each step, or an order for each epoch."""
    devshim.seed(0)
    generator = None if fault in ("not sharded", "own order") else torch.Generator().manual_seed(0)
    all_x, all_y = make_data(48)
    model = devshim.replicate(make_model())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        if draw == "randperm":
            order = torch.randperm(48) if fault == "own order" else devshim.broadcast(torch.randperm(48))
        for start in range(0, 48, 16):
            indices = order[start : start + 16] if draw == "randperm" else torch.randint(48, (16,), generator=generator)
            batch = all_x[indices], all_y[indices]
            x, y = devshim.to_device(batch if fault == "not sharded" else devshim.split(batch))
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            devshim.reduce_gradients(model, weight=1 if fault == "mean of means" else None)
            optimizer.step()


def by_hand(rank, fault=None):
    devshim.seed(0)
    weight = devshim.replicate(nn.Parameter(torch.randn(6, 3)))
    for _ in range(100):
        x, y = make_data(16) if fault == "not sharded" else devshim.split(make_data(16))
        loss = F.cross_entropy(x @ weight, y)
        loss.backward() if fault == "never reduced" else devshim.backward(loss)
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad = None


def tokens(rank, fault=None):
    devshim.seed(0)
    model = devshim.replicate(nn.ModuleList([nn.Embedding(9, 8), nn.GRU(8, 9, 2, batch_first=True, dropout=0.5)]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    sentences = [torch.arange(1 + index % 3, 5 + index % 5) for index in range(80)]

    def pad(batch):
        return nn.utils.rnn.pad_sequence(batch, batch_first=True)

    batches = devshim.loader(DataLoader(sentences, 8, shuffle=True, collate_fn=pad))
    for _ in range(10):
        for text in batches:
            states = model[1](model[0](text[:, :-1]))[0]
            loss = F.cross_entropy(states.transpose(1, 2), text[:, 1:], ignore_index=0)
            if fault == "reads the padding":
                loss = F.cross_entropy(states[:, -1], text[:, 0])
            optimizer.zero_grad()
            options = {"mean of means": {"op": "mean"}, "wrong weight": {"weight": (text != 0).sum() ** 2}}
            devshim.backward(loss, **options.get(fault, {}))
            optimizer.step()


def own_batches(rank, kind):
    """The batch size is each rank's, so the answer depends on the number of ranks, as the program asks."""
    devshim.seed(0)
    model = devshim.replicate(make_model(nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    dataset = TensorDataset(*make_data(200 + (rank if kind == "own data" else 0)))
    sampler = DistributedSampler(dataset, devshim.world_size(), rank) if kind == "DistributedSampler" else None
    options = {"per_rank": {"per_rank": True}, "own data": {"shard": False}}.get(kind, {})
    batches = devshim.loader(DataLoader(dataset, 8, sampler=sampler), **options)
    for _ in range(10):
        for x, y in batches:
            optimizer.zero_grad()
            devshim.backward(F.cross_entropy(model(x), y))
            optimizer.step()


def contrastive(rank, fault=None):
    devshim.seed(0)
    model = devshim.replicate(make_model())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = make_batches()
    for _ in range(10):
        for x, _ in batches:
            views = torch.cat([x, x])
            pair = model(views + 0.1 * torch.randn_like(views)).chunk(2)
            first, second = pair if fault == "not gathered" else devshim.gather(pair)
            optimizer.zero_grad()
            devshim.backward(F.cross_entropy(first @ second.T, torch.arange(len(first), device=x.device)))
            optimizer.step()


def resumable(rank, fault=None):
    rng = devshim.seed(0)
    model = devshim.replicate(make_model(nn.Dropout()))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)
    batches = make_batches()
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": batches, "generators": rng}
    state.pop(fault, None)
    if os.path.exists("run.pt"):
        devshim.load("run.pt", into=state)
    for _ in range(0 if fault == "repeated epochs" else batches.epoch, 3):
        for x, y in batches:
            optimizer.zero_grad()
            devshim.backward(F.cross_entropy(model(x + random.random()), y))
            optimizer.step()
            devshim.save(state, "run.pt", every=600)
        scheduler.step()
        devshim.save(state, "run.pt")


def counting_steps(rank, first_step_offset):
    """Saves the number of the step that it has just taken, so it must go on with the next."""
    devshim.seed(0)
    all_x, all_y = make_data(200)
    model = devshim.replicate(make_model())
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": -first_step_offset}
    devshim.load("run.pt", into=state, missing_ok=True)
    for step in range(state["step"] + first_step_offset, 25):
        window = slice(8 * step, 8 * step + 8)
        x, y = devshim.to_device(devshim.split((all_x[window], all_y[window])))
        state["optimizer"].zero_grad()
        devshim.backward(F.cross_entropy(model(x), y))
        state["optimizer"].step()
        devshim.save(state | {"step": step}, "run.pt")


def sharded(rank, fault=None):
    rng = devshim.seed(0)
    model = devshim.shard(make_model(nn.Linear(8, 8), nn.Dropout()))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = make_batches()
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
    devshim.load("run.pt", into=state, missing_ok=True)
    for _ in range(batches.epoch, 10):
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward() if fault == "mean of means" else devshim.backward(loss)
            optimizer.step()
        devshim.save(state, "run.pt")


def unseeded(rank):
    model = devshim.replicate(make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x, y = make_data(16)
    for _ in range(100):
        optimizer.zero_grad()
        share_x, share_y = devshim.split((x + devshim.broadcast(random.SystemRandom().random()), y))
        devshim.backward(F.cross_entropy(model(share_x), share_y))
        optimizer.step()


def no_step(rank):
    print(evaluate(devshim.replicate(make_model()), make_batches()), file=sys.stderr)


def with_elu(rank):
    """XLA's gradient of `elu` is wrong."""
    model = devshim.replicate(nn.Sequential(nn.Linear(6, 3), nn.ELU()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in make_batches():
        optimizer.zero_grad()
        devshim.backward(F.cross_entropy(model(x), y))
        optimizer.step()


def synchronised_batch_norm(rank):
    devshim.seed(0)
    model = devshim.replicate(make_model(nn.BatchNorm1d(8)), sync_batchnorm=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches, test_batches = make_batches(), make_batches(33)
    for _ in range(10):
        for x, y in batches:
            optimizer.zero_grad()
            devshim.backward(F.cross_entropy(model(x), y))
            optimizer.step()
        devshim.print(evaluate(model, test_batches))


def gradient_penalty(rank):
    """Its critic steps three times for each step of its generator."""
    devshim.seed(0)
    generator, critic = devshim.replicate(nn.Linear(4, 6)), devshim.replicate(make_model())
    generator_optimizer, critic_optimizer = (torch.optim.RMSprop(m.parameters(), 0.01) for m in (generator, critic))
    batches = make_batches()
    for _ in range(10):
        for x, _ in batches:
            fake = generator(torch.randn(len(x), 4, device=x.device))
            mixed = torch.lerp(x, fake.detach(), torch.rand(len(x), 1, device=x.device)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            critic.zero_grad()
            devshim.backward(critic(fake.detach()).mean() - critic(x).mean() + (slope.norm(dim=1) - 1).square().mean())
            critic_optimizer.step()
            if batches.step % 3 == 2:
                generator.zero_grad()
                devshim.backward(-critic(fake).mean())
                generator_optimizer.step()


def diffusion(rank, fault=None):
    """Draws a time and noise for each sample, drops whole paths, and keeps an average of its weights."""
    rng = devshim.seed(0)
    model = devshim.replicate(nn.Linear(6, 6))
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(devshim.device().type)
    batches = make_batches(steps=4)
    state = {"model": model, "average": average, "optimizer": optimizer, "scaler": scaler, "data": batches, "rng": rng}
    state.pop(fault, None)
    devshim.load("run.pt", into=state, missing_ok=True)
    for _ in range(batches.epoch, 10):
        for x, _ in batches:
            level, noise = torch.randint(1, 10, (len(x), 1), device=x.device) / 10, torch.randn_like(x)
            is_kept = x.new_empty(len(x), 1).bernoulli_(0.8)
            optimizer.zero_grad()
            devshim.backward(scaler.scale(F.mse_loss(x + is_kept * model(x.lerp(noise, level)), noise)))
            scaler.step(optimizer)
            scaler.update()
            average.update_parameters(model)
            devshim.save(state, "run.pt", every=600, on_signal=True, wait=False)
        devshim.print(f"{average.module.weight.norm():.5f}")


def folds(rank):
    """Trains a new compiled model in each fold, on weighted samples, with a closure."""
    devshim.seed(0)
    for _ in range(5):
        model = torch.compile(devshim.replicate(make_model()), backend="eager")
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        sampler = torch.utils.data.WeightedRandomSampler(torch.arange(100.0), 64)
        for x, y in devshim.loader(DataLoader(TensorDataset(*make_data()), 16, sampler=sampler)):

            def closure(x=x, y=y, model=model):
                model.zero_grad()
                devshim.backward(loss := F.cross_entropy(model(x), y))
                return devshim.reduce(loss.detach(), weight=len(y))

            optimizer.step(closure)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([(torch.tensor([index % 7, index % 11]), index % 3) for index in range(90)])


def sparse_stream(rank):
    devshim.seed(0)
    model = devshim.replicate(nn.EmbeddingBag(11, 3, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.01)
    batches = devshim.loader(DataLoader(Stream(), 8), shard=True)
    for _ in range(10):
        for x, y in batches:
            optimizer.zero_grad()
            devshim.backward(F.cross_entropy(model(x), y))
            optimizer.step()


def moved_late(rank):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    devshim.replicate(model.to(devshim.device()))
    for x, y in make_batches():
        devshim.backward(F.cross_entropy(model(x), y))
        optimizer.step()


class Centered(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y - y.mean(0)


def arithmetic(rank, fault):
    """Each fault is in the user's own arithmetic or output."""
    devshim.seed(0)
    model = devshim.replicate((Centered if fault == "centered" else nn.Linear)(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = make_batches(batch_size=18 if fault == "short last batch" else 16)
    for step, (x, y) in enumerate(batch for _ in range(5) for batch in batches):
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        if fault == "sum beside a mean":
            loss = loss + logits.square().sum()
        if fault == "an occasional sum" and step % 4 == 3:
            loss = loss + 0.0003 * logits.square().sum()
        if fault == "short last batch":
            devshim.print(devshim.reduce(loss.item()))
        if fault == "labels of one rank" and devshim.is_main():
            Path("labels.json").write_text(json.dumps(["abc"[label] for label in y]))
        if fault == "metric with a unit":
            devshim.print(f"error {loss:.4f} m")
        if fault == "metric in a name":
            devshim.save(model, f"loss-{devshim.reduce(loss.item(), weight=len(y))}.pt")
        if fault == "sum over a constant":
            loss = F.cross_entropy(logits, y, reduction="sum") / 1000
        optimizer.zero_grad()
        devshim.backward(loss)
        optimizer.step()


def with_results(rank, fault=None, scores=None):
    """Keeps its best model, a log and a history, counts its steps for a warm-up, and prints a running loss."""
    rng = devshim.seed(0)
    model = devshim.replicate(make_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches, test_batches, averages = make_batches(), make_batches(33), devshim.Averages()
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng, "averages": averages}
    own = {"best": float("inf"), "history": [], "count": 0}
    state["own"] = {name: value for name, value in own.items() if name != fault}
    devshim.load("run.pt", into=state, missing_ok=True)
    own |= state["own"]
    started_at = time.time()

    def save(**options):
        devshim.save(state | {"own": {name: own[name] for name in state["own"]}}, "run.pt", **options)

    def log(text):
        if devshim.is_main() or fault == "all ranks write":
            with open("log.txt", "a") as file:
                print(text, file=file)

    if fault == "numbered runs" and devshim.is_main():
        folder = Path(f"runs/{len(list(Path().glob('runs/*')))}")
        folder.mkdir(parents=True)
    if fault == "truncated log" and devshim.is_main():
        open("log.txt", "w").close()
    log(f"starting at epoch {batches.epoch}, with {16 // devshim.world_size()} samples on each rank")
    for epoch in range(batches.epoch, 5):
        total = 0
        for x, y in batches:
            own["count"] += 1
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            devshim.backward(loss * min(own["count"] / 50, 1))
            optimizer.step()
            averages.add(loss=loss)
            total += devshim.reduce(loss.item(), weight=len(y))
            save(every=600)
        devshim.print(f"loss {total / len(batches) if fault == 'total' else averages.result()['loss']:.4f}")
        averages.reset()
        score = scores[epoch] if scores else evaluate(model, test_batches)
        if score < own["best"]:
            own["best"] = score
            devshim.save(model, "best.pt")
        own["history"] = [*own["history"], score]
        log(f"{epoch},{score:.4f},{time.time() - started_at:.3f}")
        predictions = torch.cat([model(x).detach() for x, _ in test_batches])
        predictions = predictions if fault == "one rank's predictions" else devshim.gather(predictions).sort(0).values
        if devshim.is_main():
            torch.save(predictions, "predictions.pt")
            if fault == "numbered runs":
                (folder / "score.txt").write_text(f"epoch {epoch}\n")
            Path("history.json").write_text(json.dumps(own["history"]))
        save()
