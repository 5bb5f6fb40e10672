"""Each note stands at its line, and goes away with its cure. In a case, `#! text` marks a note that says so."""

import re
import textwrap

import pytest

from .porting import port

pytestmark = pytest.mark.needs("nbformat")

# Each has the program, and the same with its notes followed.
CASES = {
    "calls that need CUDA": (
        """
        cuda = torch.cuda.is_available()  #! write `devshim.device().type != "cpu"`
        if cuda:
            x = torch.cuda.FloatTensor(values).cuda()  #! torch.tensor(values
            torch.cuda.max_memory_allocated()  #! under `if devshim.device().type == "cuda":`
        torch.cuda.manual_seed(1)  #! devshim.seed(n)
        if x.is_cuda:  #! x.device.type != "cpu"
            model = nn.DataParallel(model)  #! devshim.to_device(model)
        """,
        """
        cuda = devshim.device().type != "cpu"
        x = torch.tensor(values, device=devshim.device())
        if devshim.device().type == "cuda":
            torch.cuda.max_memory_allocated()
        devshim.seed(1)
        if x.device.type != "cpu":
            model = devshim.to_device(model)
        """,
    ),
    "devices": (
        """
        import whisper
        os.environ["CUDA_VISIBLE_DEVICES"] = "3"  #! CUDA_VISIBLE_DEVICES=1,2 devshim run
        whisper.load_model(device="cuda")  #! str(devshim.device())
        x = x.cuda(args.gpu)  #! `args.gpu` no longer chooses
        torch.multiprocessing.spawn(main)
        device = torch.device("cuda")  #! inside the spawned function
        """,
        """
        import whisper
        def main(rank):
            whisper.load_model(device=str(devshim.device()))
        devshim.spawn(main)
        """,
    ),
    "other runtimes": (
        """
        import torch_xla.debug.metrics as met
        met.metrics_report()  #! backend == "xla"
        dist.all_gather(parts, x)  #! devshim.gather(value)
        model = nn.parallel.DistributedDataParallel(model)  #! sync=False
        with model.no_sync(): ...
        """,
        """
        if devshim.world().backend == "xla":
            import torch_xla.debug.metrics as met
            met.metrics_report()
        whole = devshim.gather(x)
        model = devshim.replicate(model)
        """,
    ),
    "what verify can't see": (
        """
        import wandb
        wandb.init()  #! if devshim.is_main():
        data = MNIST(root, download=True)  #! with devshim.main_first():
        sampler = torch.utils.data.DistributedSampler(data)  #! shuffle=True
        with open(path, "wb") as file:
            torch.save(model, file)  #! if devshim.is_main():
        """,
        """
        import wandb
        with devshim.main_first():
            data = MNIST(root, download=True)
        if devshim.is_main():
            wandb.init()
            with open(path, "wb") as file:
                torch.save(model, file)
        """,
    ),
    "a save that shares its line": (
        "if best: torch.save(model, path)  #! if devshim.is_main():",
        "if best and devshim.is_main(): torch.save(model, path)",
    ),
    "two GPUs": ('x.to("cuda:0")\nx.to("cuda:1")  #! devshim.shard(model)', "x.to(devshim.device())"),
    "a framework": ("import lightning\nlightning.Trainer()  #! devshim.backward(loss)", "devshim.backward(loss)"),
    "a star import": ("from torch.cuda import *  #! import name", "from torch.cuda import empty_cache"),
}

NEED_NO_NOTE = """
class Net(nn.Module):
    def configure_optimizers(self):
        return optim.AdamW(self.parameters())
parser.add_argument("--no-cuda", dest="cuda", action="store_false")
scaler = torch.amp.GradScaler("cuda")
if torch.cuda.is_available():
    print(torch.cuda.get_device_name())
for data in DataLoader(dataset):
    for k, v in data.items():
        data[k] = v.cuda()
    loss = model(**data).sum()
    loss.backward()
    total += loss.item()
    torch.cuda.empty_cache()
"""


@pytest.mark.parametrize("name", CASES)
def test_a_note_and_its_cure(name):
    program, followed = CASES[name]
    lines = enumerate(textwrap.dedent(program).splitlines(), 1)
    expected = {number: match[1] for number, line in lines if (match := re.search("#! (.*)", line))}
    _, notes = port(program)
    assert [line for line, _ in notes] == list(expected)
    assert all(expected[line] in message for line, message in notes)
    assert port(followed) == (textwrap.dedent(followed), [])


def test_what_a_run_or_verify_settles_gets_no_note():
    assert port(NEED_NO_NOTE)[1] == []
