"""Each edit, and the look-alikes that must stay. In a case, `-` marks a line before, and `+` a line after."""

# ruff: noqa: E501

import textwrap

import pytest

from .porting import port

pytestmark = pytest.mark.needs("nbformat")

EDITS = {
    "moves": """
        -a = x.cuda()  # moved
        +a = devshim.to_device(x)  # moved
        -b = (x + 1).cuda(0).float().cuda()
        +b = devshim.to_device(devshim.to_device(x + 1).float())
        -c = "é", (x + 1).cuda(non_blocking=True)
        +c = "é", (x + 1).to(devshim.device(), non_blocking=True)
        -d = torch.zeros(3, device="cuda:0").to('cuda').to(0)
        +d = torch.zeros(3, device=str(devshim.device())).to(devshim.device().type).to(devshim.device())
        -e = x.cuda(args.device)
        +e = devshim.to_device(x, args.device)
        -print(f"{x.cuda()} {x.cuda()}")
        +print(f"{devshim.to_device(x)} {devshim.to_device(x)}")
    """,
    "a chain over several lines": """
        +# why
        -y = (x
        +y = (devshim.to_device(x
        -     .float()  # why
        -     .cuda()
        +     .float())
              .sum())
    """,
    "choices": """
        -a = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        +a = devshim.device()
        -device = "cuda" if torch.cuda.is_available() else "cpu"
        +device = devshim.device().type
        -if torch.cuda.is_available():  # the fast one
        +if devshim.device().type != "cpu":  # the fast one
        -    c = torch.device("cuda")
        +    c = devshim.device()
         else:
             c = torch.device("cpu")
        -n = int(not torch.cuda.is_available())
        +n = int((devshim.device().type == "cpu"))
    """,
    "options, defaults and helpers": """
        -parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
        +parser.add_argument("--device", default=devshim.device().type, choices=["cuda", "cpu"])
        -config = {"device": "cuda", "kernel": "cuda"}
        +config = {"device": devshim.device().type, "kernel": "cuda"}
        -def train(model, device="cuda:0", *, eval_device="cuda"):
        +def train(model, device=str(devshim.device()), *, eval_device=devshim.device().type):
        -    return"cuda"if fast else"cpu"
        +    return devshim.device().type if fast else"cpu"
        -train(model, "cuda")
        +train(model, devshim.device().type)
         class Config:
        -    device: str = "cuda"
        +    device: str = devshim.device().type
    """,
    "a GPU that an option picks": """
        -torch.cuda.set_device(args.gpu)
        -a = torch.device(f"cuda:{args.gpu}"), torch.device("cuda", args.gpu), x.cuda(args.gpu)
        +a = devshim.device(), devshim.device(), devshim.to_device(x)
        -b = x.to("cuda:%d" % args.gpu), x.to("cuda:" + str(args.gpu)), x.to("cuda:{}".format(args.gpu))
        +b = x.to(str(devshim.device())), x.to(str(devshim.device())), x.to(str(devshim.device()))
    """,
    "a device that is compared with a plain cuda": """
        -device = torch.device("cuda")
        +device = torch.device(devshim.device().type)
         fast = device == torch.device("cuda")
    """,
    "a device that gets its index later": """
        -device = torch.accelerator.current_accelerator()
        +device = torch.device(devshim.device().type)
         x.to(f"{device}:{index}")
    """,
    "a move under a test": """
        -cuda = not args.no_cuda and torch.cuda.is_available()
        +cuda = not args.no_cuda and devshim.device().type != "cpu"
         if cuda:
        -    model.cuda()
        +    devshim.to_device(model)
        +devshim.replicate(model, device=next(model.parameters()).device)
         optimizer = optim.SGD(model.parameters())
    """,
    "a move right before the optimizer": """
        -a = Net().cuda()
        +a = devshim.replicate(Net())
        -b.to(args.device)
        +devshim.replicate(b, device=args.device)
        -criterion = nn.MSELoss().cuda()
        +criterion = devshim.to_device(nn.MSELoss())
         optim.SGD([*a.parameters(), *(p for p in b.parameters() if p.requires_grad)])
    """,
    "a model that changes after its move": """
        -model = Net().to(device)
        +model = devshim.to_device(Net(), device=device)
         model.apply(initialise)
        +devshim.replicate(model, device=device)
         first = optim.Adam(model.parameters())
         second = optim.Adam(model.parameters())
    """,
    "a move after the optimizer": """
        +devshim.replicate(model, device=next(model.parameters()).device)
         optimizer = optim.Adam(model.parameters())
        -model.to("cuda")
        +devshim.to_device(model)
    """,
    "groups, a head, and another library's optimizer": """
         def groups():
        -    model = Net().cuda()
        +    model = devshim.to_device(Net())
             decayed = [p for name, p in model.named_parameters() if "bias" not in name]
        +    devshim.replicate(model)
             return optim.AdamW([{"params": decayed}])
         def head():
        -    model = nn.Sequential().cuda()
        +    model = devshim.replicate(nn.Sequential())
             return optim.SGD(model.head.parameters())
         class Agent:
             def __init__(self):
        -        self.net = Net().cuda()
        +        self.net = devshim.replicate(Net())
                 self.optimizer = Lion(self.net.parameters())
    """,
    "an update by hand": """
         for seed in range(3):
        -    model = Net().cuda()
        +    model = devshim.replicate(Net())
             for x in data:
                 for p in model.parameters():
                     p.data -= 0.1 * p.grad
    """,
    "a step": """
        -loader = DataLoader(data, batch_size=4)
        +loader = devshim.loader(DataLoader(data, batch_size=4), device="cpu")
        -with torch.autocast("cuda", dtype=torch.bfloat16), torch.cuda.amp.autocast(enabled=a or b):
        +with devshim.autocast(torch.bfloat16), devshim.autocast(torch.float16, enabled=(a or b) and devshim.device().type == "cuda"):
        -    scaler.scale(loss).backward(retain_graph=True)
        +    devshim.backward(scaler.scale(loss), retain_graph=True)
        -if torch.cuda.is_available(): torch.cuda.synchronize()
        +if devshim.device().type != "cpu": devshim.mark_step(wait=True)
    """,
    "seeds": """
         random.seed(n)
        -torch.manual_seed(n)
        +devshim.seed(n)
        -if torch.cuda.is_available():
        -    torch.cuda.manual_seed_all(n)  # every GPU
        +# every GPU
         np.random.seed(n)
    """,
    "states": """
         for epoch in range(3):
             state = {"model": model.state_dict(), "epoch": epoch + 1}
        -    torch.save(state, f=path)
        +    devshim.save(state, path)
        -saved = torch.load(path, map_location="cuda")
        +saved = devshim.load(path)
         model.load_state_dict(saved["model"])
    """,
    "a save that may hold objects": """
        -torch.save({"model": model.state_dict(),
        -            "args": args}, path)  # all of it
        +if devshim.is_main():
        +    torch.save({"model": model.state_dict(),
        +                "args": args}, path)  # all of it
        +devshim.barrier()
    """,
    "a folder": """
         if not os.path.exists(out):
        -    os.mkdir(out)
        +    os.makedirs(out, exist_ok=True)
    """,
    "aliases": """
         import torch as th
         from torch.cuda import synchronize as wait
         from torch.utils import data
        -wait()
        +devshim.mark_step(wait=True)
        -for data in data.DataLoader(x): th.device("cuda")
        +for data in devshim.loader(data.DataLoader(x), device="cpu"): devshim.device()
    """,
    "DDP": """
         from torch.nn.parallel import DistributedDataParallel as DDP
         def main(rank, count):
        -    dist.init_process_group("nccl", rank=rank, world_size=count)  # NCCL
        -    torch.cuda.set_device(rank)
        -    model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(Net()).to(rank), device_ids=[rank])
        +    # NCCL
        +    model = devshim.replicate(Net().to(devshim.device()))
             optim.SGD(model.parameters())
        -    x = x.to(f"cuda:{rank}") * dist.get_world_size()
        +    x = x.to(str(devshim.device())) * devshim.world_size()
        -    dist.all_reduce(x, op=dist.ReduceOp.MAX)
        +    x.detach().copy_(devshim.reduce(x, "max"))
        -    dist.broadcast(x, src=1)
        +    x.detach().copy_(devshim.broadcast(x, 1))
             if rank == 0:
        -        torch.save(model.module.state_dict(), "a.pt")
        +        torch.save(model.state_dict(), "a.pt")
        -    dist.barrier(); dist.destroy_process_group()
        +    devshim.barrier(); pass
        -torch.multiprocessing.spawn(main, args=(2,), nprocs=2, join=True)
        +devshim.spawn(main, args=(2,), nprocs=2)
    """,
    "blocks that lose their last statement": """
         def main():
        -    if distributed:
        -        dist.init_process_group()
        -        torch.cuda.set_device(0)
             if is_ready():
        -        dist.destroy_process_group()
        +        pass
    """,
    "torch_xla": """
        -import torch_xla
        -import torch_xla.core.xla_model as xm
        -import torch_xla.distributed.parallel_loader as pl
         def main(index):
        -    device = xm.xla_device()
        +    device = devshim.device()
             batches = DataLoader(data)
        -    for x in pl.MpDeviceLoader(batches, device), pl.ParallelLoader(batches, [device]).per_device_loader(device):
        +    for x in devshim.loader(batches), devshim.loader(batches):
        -        loss.backward()
        -        xm.optimizer_step(optimizer, barrier=True)  # step
        +        devshim.backward(loss)
        +        optimizer.step()  # step
        +        devshim.mark_step()
        -    xm.master_print(xm.mesh_reduce("tag", hits, sum), xm.all_reduce(xm.REDUCE_MAX, x), xm.all_gather(x))
        +    devshim.print(devshim.reduce(hits, "sum"), devshim.reduce(x, "max"), devshim.gather(x))
        -    xm.rendezvous("done")
        +    devshim.barrier()
        -    xm.save(model.state_dict(), "a.pt")
        +    devshim.save(model.state_dict(), "a.pt")
        -torch_xla.launch(main)
        +devshim.spawn(main)
    """,
}

LEFT_ALONE = {
    "text": 'a = "x.cuda() and torch.device(\'cuda\')"  # loss.backward()',
    "a shadowed name": "def f(DataLoader):\n    return DataLoader(x)",
    "another package's name": "from mine import DataLoader as Loader, save\nsave(Loader(x).state_dict(), 'a')",
    "another package's device": 'import xgboost\nxgboost.XGBClassifier(device="cuda" if torch.cuda.is_available() else "cpu")',
    "a key": 'device = settings.get("cuda")',
    "a test that protects CUDA's own call": "cuda = torch.cuda.is_available()\nTensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor",
    "two GPUs": "a, b = x.cuda(1), x.cuda()",
    "a GPU for each layer": "for gpu in range(2):\n    x.cuda(gpu)",
    "a class's own methods": "class A:\n    def cuda(self): ...\n    def backward(self): ...\na = A()\na.cuda()\na.backward()",
    "a given gradient": "y.backward(torch.ones(3))",
    "a model that may be missing": "optim.SGD(head.parameters() if head else [])",
    "a comprehension's model": "[optim.SGD(net.parameters()) for net in nets]",
    "a seed that would undo NumPy's": "np.random.seed(1)\ntorch.manual_seed(2)",
    "a seed whose generator is used": "generator = torch.manual_seed(2)",
    "a worker's seed": "class D:\n    def __getitem__(self, i):\n        torch.manual_seed(i)",
    "an open file": 'with open("a", "wb") as file:\n    torch.save(m.state_dict(), file)',
    "a file for each rank": 'torch.save(m.state_dict(), f"{devshim.rank()}.pt")',
    "a loaded tensor": 'saved = torch.load("a.pt")\nm.load_state_dict(saved["m"])\nx += saved["mean"]',
    "one rank's work": "if devshim.is_main():\n    loss.backward()\n    DataLoader(x)\n    torch.save(m.state_dict(), 'a')",
    "work after the others return": "def f():\n    if devshim.rank():\n        return\n    torch.save(m.state_dict(), 'a')",
    "a loader whose type is tested": "isinstance(DataLoader(x), DataLoader)",
    "a port by hand": "devshim.shard(model)\noptim.SGD(model.parameters())\ndevshim.loader(a)\nDataLoader(b)",
    "a subgroup": "dist.all_reduce(x, group=pair)\ndist.barrier(pair)",
    "another framework": "from accelerate import Accelerator\nAccelerator().prepare(DataLoader(x))",
    "FSDP": "dist.init_process_group()\ndist.fsdp.fully_shard(model)\nloss.backward()",
    "a variable named devshim": "def f(devshim):\n    return x.cuda()",
}  # fmt: skip


@pytest.mark.parametrize("name", EDITS)
def test_an_edit(name):
    lines = textwrap.dedent(EDITS[name]).strip("\n").splitlines()
    before, after = ("".join(f"{line[1:]}\n" for line in lines if line[0] != other) for other in "+-")
    assert port(before)[0] == after


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_not_certain_stays(name):
    assert port(LEFT_ALONE[name])[0] == LEFT_ALONE[name]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("@cache\ndef f(): x.cuda()", "import devshim\n@cache\ndef f(): devshim.to_device(x)"),
        ("import torch; x.cuda()", "import devshim\nimport torch; devshim.to_device(x)"),
        ("x.cuda()", "import devshim\ndevshim.to_device(x)"),
        ('#!/bin/python\n"""Doc."""\nx.cuda()\n', '#!/bin/python\n"""Doc."""\nimport devshim\ndevshim.to_device(x)\n'),
        (
            "import os\nos.environ['A'] = '1'\nimport torch\nimport sys\n\nx.cuda()\nimport re\n",
            "import os\nos.environ['A'] = '1'\nimport torch\nimport sys\nimport devshim\n\ndevshim.to_device(x)\nimport re\n",
        ),
        (
            "from torch.cuda.amp import autocast\nwith autocast(False): ...\n",
            "from torch.cuda.amp import autocast\nimport torch\nimport devshim\nwith devshim.autocast(torch.float16, enabled=False): ...\n",
        ),
    ],
)  # fmt: skip
def test_imports_follow_the_edits(before, after):
    assert port(before, header="")[0] == after
