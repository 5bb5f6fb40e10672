"""Each note stands at its line, and goes away with its cure. In a case, `#! name` marks a line that gets a note."""

import re
import textwrap
from pathlib import Path

import pytest

from .porting import port

pytestmark = pytest.mark.needs("libcst", "nbformat")

# Each has the program, and the same with its notes followed.
CASES = {
    "metrics and decisions": (
        """
        def evaluate(batches):
            hits, outputs = 0, []
            for i, (x, y) in enumerate(batches):
                hits += (model(x) == y).sum().item()  #! metric
                outputs.append(model(x))  #! metric
                meter.update(len(y))  #! metric
                print(i, x.shape[1])
            return hits / 100
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for epoch in range(3):
            accuracy = evaluate(DataLoader(data))
            print(f"{epoch} {accuracy}")  #! metric
            scheduler.step(accuracy)  #! decision
            if accuracy > 0.9:  #! decision
                break
        """,
        """
        def evaluate(batches):
            hits, outputs = 0, []
            for x, y in batches:
                hits += (model(x) == y).sum().item()
                outputs.append(model(x))
                meter.update(devshim.reduce(len(y), "sum"))
            hits = devshim.reduce(hits, "sum")
            outputs = devshim.gather(outputs)
            print(outputs)
            return hits / 100
        for epoch in range(3):
            accuracy = evaluate(DataLoader(data))
            print(f"{epoch} {accuracy}")
            if accuracy > 0.9:
                break
        """,
    ),
    "losses": (
        """
        summed = nn.MSELoss(reduction="sum").cuda()
        for x, y in DataLoader(data):
            a, b = model(x), model(y)
            summed(a, y).backward()  #! summed loss
            (F.mse_loss(a, y) + (a - y).abs().sum()).backward()  #! summed loss
            F.cross_entropy(a, y, ignore_index=0).backward()
            F.cross_entropy(a @ b.T, y).backward()  #! pairwise loss
            (a / a.std()).mean().backward()  #! batch statistic
            a.backward(b)  #! backward
        """,
        """
        for x, y in DataLoader(data):
            a, b = model(x), model(y)
            devshim.backward(F.mse_loss(a, y, reduction="sum"), "sum")
            ((a - y).abs().sum() / len(y)).backward()
            (a - y).sum(1).mean().backward()
            loss = F.mse_loss(a @ model.weight.T, y)
            loss += sum(p.square().sum() for p in model.parameters())
            loss.backward()
            devshim.backward(F.cross_entropy(a, y, ignore_index=0), weight=(y != 0).sum())
            a, b = devshim.gather((a, b))
            F.cross_entropy(a @ b.T, torch.arange(len(a))).backward()
        """,
    ),
    "data": (
        """
        class Stream(torch.utils.data.IterableDataset): ...
        stream = DataLoader(Stream())  #! stream
        features = torch.randn(9, 2)  #! random data
        train, test = torch.utils.data.random_split(torch.utils.data.TensorDataset(features), [8, 1])  #! random split
        sampler = torch.utils.data.DistributedSampler(train)  #! sampler
        optimizer = torch.optim.SGD(groups, lr=0.1 * dist.get_world_size())  #! world size
        for x, y in DataLoader(train, batch_size=size):
            x = x.view(size, -1)  #! batch size
            model(x).cpu().argmax(1) == y  #! batch on device
        """,
        """
        class Stream(torch.utils.data.IterableDataset): ...
        stream = devshim.loader(DataLoader(Stream()), shard=True)
        features = devshim.broadcast(torch.randn(9, 2))
        data = torch.utils.data.TensorDataset(features)
        train, test = torch.utils.data.random_split(data, [8, 1], generator=torch.Generator().manual_seed(0))
        for x, y in DataLoader(train, batch_size=size):
            x = x.view(len(x), -1) + torch.randn(len(x), 1)
            y.cpu().numpy()
        """,
    ),
    "no loader": (
        """
        hidden = model.init_hidden(args.batch_size)  #! batch size
        for step in range(9):
            model(get_batch()).mean().backward()  #! no loader, mark_step
        """,
        """
        hidden = model.init_hidden(len(devshim.split(get_batch())))
        for step in range(9):
            model(devshim.split(get_batch())).mean().backward()
            devshim.mark_step()
        """,
    ),
    "data of each rank's own": (
        """
        env = gym.make()
        env.reset(seed=devshim.rank())
        total = 0
        for step in range(9):
            total += model(devshim.split(batch)).item()  #! metric
            if env.step(0)[1] > 3:  #! decision
                break
        """,
        """
        env = gym.make()
        env.reset(seed=devshim.rank())
        for step in range(9):
            for time in range(99):
                _, reward, done = env.step(0)
                if done:
                    break
            (reward * model(x)).mean().backward()
            devshim.mark_step()
            if devshim.reduce(reward) > 3:
                break
        """,
    ),
    "models": (
        """
        class Net(nn.Module):
            def __init__(self):
                self.norm = nn.BatchNorm1d(3)
        net = Net().cuda()
        net.apply(initialise)  #! initialised late
        net.head = nn.Linear(3, 1)  #! initialised late
        scale = nn.Parameter(torch.ones(1))
        torch.optim.SGD([*net.parameters(), scale])  #! not replicated
        net.no_sync()  #! wrapper
        other = nn.Linear(1, 1)
        if args.gpu:
            other.cuda()  #! not replicated
        """,
        """
        net = devshim.replicate(nn.Sequential(nn.BatchNorm1d(3)).apply(initialise), sync_batchnorm=True)
        scale = devshim.replicate(nn.Parameter(torch.ones(1)))
        torch.optim.SGD([*net.parameters(), scale])
        """,
    ),
    "a trial call": (
        """
        net = nn.Linear(1, 1)
        for batch in DataLoader(data):
            break
        net(**batch)  #! called early
        net.cuda()
        """,
        """
        net = nn.Linear(1, 1)
        net(torch.ones(1))
        net.cuda()
        for batch in DataLoader(data):
            net(**batch)
        """,
    ),
    "files": (
        """
        data = MNIST("data", download=True)  #! download
        os.mkdir("out")  #! file
        open("log.txt", "a")  #! file
        torch.save(outputs, "outputs.pt")  #! checkpoint
        torch.load("outputs.pt")  #! checkpoint
        """,
        """
        with devshim.main_first():
            data = MNIST("data", download=True)
        os.makedirs("out", exist_ok=True)
        open("notes.txt")
        if devshim.is_main():
            open("log.txt", "a")
        """,
    ),
    "ranks": (
        """
        device = torch.device("cuda")  #! before spawn
        def test(batches):
            for x in batches: ...  #! some ranks
        def main(rank):
            batches = devshim.loader(DataLoader(data))
            torch.manual_seed(rank)  #! seed
            if rank == 0:
                test(batches)
        devshim.spawn(main)
        """,
        """
        def test(batches):
            for x in batches: ...
        def main(rank):
            batches = devshim.loader(DataLoader(data))
            if rank == 0:
                with devshim.solo():
                    test(batches)
        devshim.spawn(main)
        """,
    ),
    "CUDA": (
        """
        from torch.optim import *  #! name
        use_gpu = not args.cpu and torch.cuda.is_available()  #! device test
        device = torch.device("cuda" if use_gpu else "cpu")  #! device option
        size = 512 if use_gpu else 8
        torch.cuda.max_memory_allocated()  #! not portable
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  #! not portable
        x.to("cuda:1")  #! device
        torch.cuda.amp.GradScaler()  #! float16
        """,
        """
        device = devshim.device()
        if device.type == "cuda":
            torch.cuda.max_memory_allocated()
        DataLoader(data, pin_memory=torch.cuda.is_available())
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_notes_stand_at_their_lines(name):
    source = CASES[name][0]
    marks = [(number, line.partition("#! ")[2]) for number, line in enumerate(source.splitlines(), 1)]
    assert port(source)[1] == {(number, note) for number, mark in marks if mark for note in mark.split(", ")}


@pytest.mark.parametrize("name", CASES)
def test_a_correct_program_gets_no_note(name):
    assert port(CASES[name][1])[1] == set()


def test_a_written_files_notes_have_its_new_line_numbers():
    from devshim._tools.migrate.script import port_script

    source = """
        import torch
        gpu = wanted and torch.cuda.is_available()
        if gpu:
            device = torch.device("cuda")
        else:
            device = torch.device("cpu")
        print(torch.cuda.memory_allocated(), torch.zeros(1,
            device="cuda"), torch.cuda.Stream())
    """
    ported = port_script(textwrap.dedent(source).encode(), "f.py", new_line_numbers=True)
    lines = [ported.content.decode().splitlines()[int(note.split(":")[1]) - 1] for note in ported.notes]
    assert [re.search(r"device =|memory|Stream", line)[0] for line in lines] == ["device =", "memory", "Stream"]


def test_the_manual_explains_every_note():
    from devshim._tools.migrate import messages

    manual = (Path(__file__).parents[3] / "docs" / "migration.md").read_text()
    names = {text.partition(":")[0] for name, text in vars(messages).items() if name.isupper()}
    assert set(re.findall(r"^\| \*\*(.+?)\*\*", manual, re.MULTILINE)) == names
