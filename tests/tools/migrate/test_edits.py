"""Each edit, and the look-alikes that must stay. In a case, `-` marks a line before, and `+` a line after."""

# ruff: noqa: E501

import textwrap

import pytest

from .porting import port

pytestmark = pytest.mark.needs("libcst", "nbformat")

EDITS = {
    "tensors": """
        -a = x.cuda()  # moved
        +a = devshim.to_device(x)  # moved
        -b = (x + 1).cuda(0).float()
        +b = devshim.to_device((x + 1)).float()
        -c = x.cuda(non_blocking=True)
        +c = x.to(devshim.device(), non_blocking=True)
        -d = torch.zeros(3, device="cuda:0").to('cuda')
        +d = torch.zeros(3, device=devshim.device()).to(devshim.device())
        -print(f"{x.cuda()}")
        +print(f"{devshim.to_device(x)}")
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
        -b = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        +b = devshim.device()
         x.to(b)
        -if torch.cuda.is_available():  # the fast one
        -    c = torch.device("cuda")
        -else:
        -    c = torch.device("cpu")
        +# the fast one
        +c = devshim.device()
    """,
    "a name that is used as a string stays one": """
        -device = "cuda" if torch.cuda.is_available() else "cpu"
        +device = devshim.device().type
        -FOR_OTHER_FILES = "cuda" if torch.cuda.is_available() else "cpu"
        +FOR_OTHER_FILES = devshim.device().type
         def step(x, where):
             return x.to(where), where == "cuda"
         step(x, device)
    """,
    "a device that gets its index later": """
        -kind = torch.accelerator.current_accelerator()
        +kind = torch.device(devshim.device().type)
         x.to(f"{kind}:{index}")
    """,
    "a device in a class of settings": """
         class Config:
        -    device = "cuda"
        +    device = devshim.device()
        -model = nn.Linear(1, 1).to(Config.device)
        +model = devshim.replicate(nn.Linear(1, 1))
    """,
    "guards": """
        -if torch.cuda.is_available():
        -    # Onto the GPU.
        -    x, y = x.cuda(), y.cuda()
        +# Onto the GPU.
        +x, y = devshim.to_device(x), devshim.to_device(y)
        -z = z.cuda() if torch.cuda.is_available() else z
        +z = devshim.to_device(z)
        -if torch.cuda.is_available(): torch.cuda.synchronize()
        +devshim.mark_step(wait=True)
    """,
    "models": """
         from elsewhere import Net
         class Block(nn.Module):
             def __init__(self):
        -        self.layer = nn.Linear(1, 1).cuda()
        +        self.layer = devshim.to_device(nn.Linear(1, 1))
        -a = Block().cuda()
        +a = devshim.replicate(Block())
         b = Net()
        -b.to("cuda")
        +devshim.replicate(b)
         b.parameters()
        -criterion = nn.MSELoss().cuda()
        +criterion = devshim.to_device(nn.MSELoss())
    """,
    "a step": """
        -loader = DataLoader(data, batch_size=4)
        +loader = devshim.loader(DataLoader(data, batch_size=4))
        -with torch.autocast("cuda", dtype=torch.bfloat16), torch.cuda.amp.autocast(enabled=fast):
        +with devshim.autocast(torch.bfloat16), devshim.autocast(torch.float16, enabled=fast):
        -    scaler.scale(loss).backward(retain_graph=True)
        +    devshim.backward(scaler.scale(loss), retain_graph=True)
         for x, y in loader:
        -    labels.append(y.numpy())
        +    labels.append(y.cpu().numpy())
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
    "checkpoints": """
         state = {"model": model.state_dict(), "epoch": 3}
        -torch.save(state, f=path)
        +devshim.save(state, path)
        -saved = torch.load(path, map_location="cuda")
        +saved = devshim.load(path)
         model.load_state_dict(saved["model"])
    """,
    "aliases": """
        -import torch as th
        -from torch.cuda import synchronize as wait
         from torch.utils import data as D
         Loader = D.DataLoader
        -wait()
        +devshim.mark_step(wait=True)
        -a = Loader(x), th.device("cuda")
        +a = devshim.loader(Loader(x)), devshim.device()
    """,
    "a move before DDP": """
         net = nn.Linear(1, 1)
        -net.to("cuda")
        -net = nn.parallel.DistributedDataParallel(net)
        +devshim.to_device(net)
        +net = devshim.replicate(net)
    """,
    "DDP": """
        -from torch.nn.parallel import DistributedDataParallel as DDP
         def main(rank, count):
        -    dist.init_process_group("nccl", rank=rank, world_size=count)  # NCCL
        -    torch.cuda.set_device(rank)
        -    model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(Net()).to(rank), device_ids=[rank])
        +    # NCCL
        +    model = devshim.replicate(Net(), sync_batchnorm=True)
        -    sampler = torch.utils.data.DistributedSampler(data, seed=1)
        +    sampler = torch.utils.data.DistributedSampler(data, num_replicas=devshim.world_size(), rank=devshim.rank(), seed=1)
        -    train, test = DataLoader(data, sampler=sampler), DataLoader(data)
        +    train, test = devshim.loader(DataLoader(data, sampler=sampler)), devshim.loader(DataLoader(data), shard=False)
        -    x = x.to(f"cuda:{rank}") * dist.get_world_size() * dist.is_initialized()
        +    x = x.to(devshim.device()) * devshim.world_size() * (devshim.world_size() > 1)
        -    dist.all_reduce(x, op=dist.ReduceOp.MAX)
        +    x.detach().copy_(devshim.reduce(x, "max"))
        -    dist.broadcast_object_list(names, src=1)
        +    names[:] = devshim.broadcast(names, src=1)
        -    if rank == 0:
        -        torch.save(model.module.state_dict(), "a.pt")
        +    devshim.save(model.state_dict(), "a.pt")
        -    dist.barrier(); dist.destroy_process_group()
        +    devshim.barrier()
        -torch.multiprocessing.spawn(main, args=(2,), nprocs=2, join=True)
        +devshim.spawn(main, args=(2,), nprocs=2)
    """,
    "blocks that lose their last statement": """
         def main():
        -    if distributed:
        -        dist.init_process_group()  # NCCL
        +    # NCCL
             if is_ready():
        -        dist.destroy_process_group()
        +        pass
        -    nn.Linear(dist.get_rank(), 1).cuda()
        +    devshim.replicate(nn.Linear(devshim.rank(), 1))
    """,
    "torch_xla": """
        -import torch_xla
        -import torch_xla.core.xla_model as xm
        -import torch_xla.distributed.parallel_loader as pl
         def main(index):
        -    device = xm.xla_device()
        +    device = devshim.device()
        -    for x in pl.MpDeviceLoader(batches, device):
        +    for x in devshim.loader(batches, shard=False):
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
    "another package's device": 'import xgboost\nxgboost.XGBClassifier(device="cuda")',
    "an option's default": 'parser.add_argument("--device", default="cuda")',
    "a parameter's default": 'def f(x, device="cuda"):\n    return x.to(device)',
    "two GPUs": 'a, b, c = x.to("cuda:0"), x.cuda(1), x.cuda()',
    "an index that is no rank": "for i in range(2):\n    x.cuda(i)",
    "a choice of the program's own": 'x.to("cpu" if offload else "cuda")',
    "a generator": 'torch.Generator(device="cuda")',
    "a class's own methods": "class A:\n    def cuda(self): ...\n    def backward(self): ...\na = A()\na.cuda()\na.backward()",
    "a given gradient": "y.backward(torch.ones(3))",
    "a seed that would undo NumPy's": "np.random.seed(1)\ntorch.manual_seed(2)",
    "a seed whose generator is used": "generator = torch.manual_seed(2)",
    "a worker's seed": "class D:\n    def __getitem__(self, i):\n        torch.manual_seed(i)",
    "a pickled model": 'm = nn.Linear(1, 1)\ntorch.save(m, "a")\ntorch.save({"m": m, "o": o.state_dict()}, "b")',
    "an open file": 'with open("a", "wb") as file:\n    torch.save(m.state_dict(), file)',
    "a file for each rank": 'torch.save(m.state_dict(), f"{devshim.rank()}.pt")',
    "loaded data": 'x = torch.load("features.pt")',
    "one rank's work": "if devshim.is_main():\n    loss.backward()\n    DataLoader(x)\n    torch.save(m.state_dict(), 'a')",
    "work after the others return": "def f():\n    if devshim.rank():\n        return\n    torch.save(m.state_dict(), 'a')",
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
        ("x.cuda()", "import devshim\ndevshim.to_device(x)"),
        ('#!/bin/python\n"""Doc."""\nx.cuda()\n', '#!/bin/python\n"""Doc."""\nimport devshim\ndevshim.to_device(x)\n'),
        (
            "import os\nos.environ['A'] = '1'\nimport torch\nimport sys\n\nx.cuda()\nimport re\n",
            "import os\nos.environ['A'] = '1'\nimport torch\nimport sys\nimport devshim\n\ndevshim.to_device(x)\nimport re\n",
        ),
        (
            "from torch.cuda.amp import autocast, GradScaler\nwith autocast(): GradScaler\n",
            "from torch.cuda.amp import GradScaler\nimport torch\nimport devshim\nwith devshim.autocast(torch.float16): GradScaler\n",
        ),
    ],
)  # fmt: skip
def test_imports_follow_the_edits(before, after):
    assert port(before, header="")[0] == after
