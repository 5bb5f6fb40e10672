"""The notes. Each starts with a name, under which docs/migration.md explains it, and ends with the usual cure."""

SUMMED_METRIC = (
    'metric: `{name}` collects only this rank\'s samples. After the loop, use devshim.reduce({name}, "sum") for a sum '
    "over samples or a count, or devshim.gather({name}) for a list. If you add up batch means, add "
    "devshim.reduce(mean, weight=len(batch)) instead."
)
METRIC_OBJECT = (
    "metric: `{name}` is given only this rank's samples. Pass it values that went through devshim.gather, or "
    "devshim.reduce(mean, weight=len(batch)) with the whole batch's length."
)
REPORTED_METRIC = (
    "metric: this reports on one rank's samples only: {names}. On every rank, first take devshim.reduce(mean, "
    'weight=len(batch)) of a mean, or devshim.reduce(total, "sum") of a sum or a count.'
)
DECISION = (
    "decision: the ranks may decide differently, since each has its own {names}. Pass the value through "
    "devshim.reduce first."
)
SUMMED_LOSS = (
    "summed loss: this loss comes from a sum, and backward expects a mean. If it sums over the batch, write "
    'devshim.backward(loss, "sum"). If it is a mean after all, say so: devshim.backward(loss, "mean").'
)
PAIRWISE_LOSS = (
    "pairwise loss: this compares the samples of a batch with each other, and a rank has only its share. Pass the "
    "features and the labels through devshim.gather first."
)
BATCH_STATISTIC = (
    "batch statistic: this is computed over the batch, and a rank has only its share. Pass its input through "
    "devshim.gather first."
)
PLAIN_BACKWARD = (
    "backward: this pass was left as it is, so its gradients stay on this rank. If they train a model, have every "
    "rank call devshim.backward(loss), or devshim.reduce_gradients(model) after it."
)
RANDOM_SPLIT = (
    "random split: torch draws other numbers on each rank, so the ranks would split the data differently. Pass "
    "generator=torch.Generator().manual_seed(0), or wrap the result in devshim.broadcast."
)
RANDOM_DATA = (
    "random data: torch draws other numbers on each rank, and all ranks must hold the same data. Wrap the result in "
    "devshim.broadcast, or pass generator=torch.Generator().manual_seed(0)."
)
HAND_MADE_BATCHES = (
    "no loader: this loss's batches don't come from a DataLoader in this file, so nothing divides them among the "
    "ranks. Make the same batch on every rank (pass random indices through devshim.broadcast), and take this rank's "
    "share with devshim.split(batch). If each rank gathers data of its own, as with environments, seed it with "
    "devshim.rank()."
)
NO_MARK_STEP = (
    "mark_step: without a loader, XLA can't tell where a step ends. Call devshim.mark_step() after the optimizer's "
    "step."
)
FIXED_BATCH_SIZE = (
    "batch size: `{name}` is the size of the whole batch, and this rank has a share of it. Use len() of the batch."
)
DISTRIBUTED_SAMPLER = (
    "sampler: with a DistributedSampler, batch_size is each rank's and some samples may be repeated, so the answer "
    "depends on the number of ranks. Remove the sampler and its set_epoch, pass shuffle= to the DataLoader, and make "
    "batch_size the whole step's."
)
UNSHARDED_LOADER = (
    "sampler: this DataLoader had no DistributedSampler, so it got shard=False and every rank reads what it read "
    "before. Remove shard=False to divide it among the ranks."
)
STREAM = (
    "stream: devshim can't tell whether an IterableDataset gives each rank its own samples. Pass shard=True to "
    "devshim.loader to have it divided, or shard=False if it already is."
)
PLAIN_LOADER = (
    "some ranks: only some ranks make this DataLoader, so it was left as it is. Move its batches with "
    "devshim.to_device, or have all ranks use it through devshim.loader."
)
BATCH_ON_DEVICE = (
    "batch on device: devshim.loader puts `{name}` on the device, and this needs it on the CPU. Use {name}.cpu()."
)
WORLD_SIZE = (
    "world size: the answer depends on the number of ranks here. A devshim batch is the same on any number, so drop "
    "the factor."
)
NOT_REPLICATED = (
    "not replicated: `{name}` is trained, but this file doesn't pass it through devshim.replicate. Do that where it "
    "is made, in place of its move, and see that its inputs go through devshim.to_device."
)
CONDITIONAL_REPLICATE = (
    "not replicated: the model is replicated only under this condition, and ranks on the CPU need it too. Take it out "
    "of the `if`."
)
CALLED_BEFORE_REPLICATE = (
    "called early: the loader has put this batch on the device, but `{name}` isn't there yet, and may differ between "
    "ranks. Call devshim.replicate before this line."
)
CHANGED_AFTER_REPLICATE = (
    "initialised late: this changes `{name}` after devshim.replicate, and random values differ between ranks. Call "
    "devshim.replicate after it instead."
)
WRAPPER_ATTRIBUTE = (
    "wrapper: the model is no longer wrapped, so it has no `{name}`. Use the model itself. In place of no_sync(), "
    "pass sync=False to devshim.backward."
)
FILE_WRITE = (
    "file: every rank would write this. Put it under `if devshim.is_main():`, and keep devshim's other calls outside."
)
MAKE_FOLDER = (
    "file: every rank would make this folder, and all but the first would fail. Use os.makedirs(path, exist_ok=True)."
)
PLAIN_SAVE = (
    "checkpoint: every rank would write this file, and it is not plainly a state_dict going to a path. If it is the "
    "same on all ranks, use devshim.save(state, path), which stores a model by its state_dict. Otherwise gather it "
    "first."
)
GUARDED_SAVE = (
    "checkpoint: only some ranks come here, so this was left as it is, and it stores tensors with their device. Use "
    "devshim.save(state, path), and have every rank call it."
)
PLAIN_LOAD = (
    "checkpoint: this puts tensors on the device that they were saved from. Pass map_location, or for a checkpoint "
    "use devshim.load(path, into=model) on every rank."
)
DOWNLOAD = "download: all ranks would download this at once. Put it in `with devshim.main_first():`."
SOME_RANKS = (
    "some ranks: all ranks must take part in {name}, and only some come here. Take it out of the test of the rank, or "
    "put it in `with devshim.solo():`."
)
BEFORE_SPAWN = (
    "before spawn: this runs before the ranks start, so they would all get one process's {name}. Move it into the "
    "function that is spawned, or start the script with `devshim run`."
)
SEED = (
    "seed: this was left as it is, because devshim.seed(n) would seed Python and NumPy too, or because the seed "
    "differs between ranks. Call devshim.seed(n) once, with the same n on all ranks: it gives each rank its own "
    "dropout."
)
FLOAT16 = (
    "float16: it needs a GradScaler, and TPUs don't have it. devshim.autocast() with no dtype uses bfloat16, which "
    "needs no scaler."
)
GRAD_SCALER = (
    "float16: this scaler turns itself off without CUDA. Remove it if you use bfloat16, or use "
    "torch.amp.GradScaler(devshim.device().type)."
)
DEVICE_OPTION = (
    "device option: an option of yours took part in choosing the device, and no longer does. To stay on the CPU, set "
    "DEVSHIM_BACKEND=cpu or pass --backend cpu to `devshim run`."
)
DEVICE_NAME = "device: it is not certain that {name} means this rank's device. If it does, use devshim.device()."
AVAILABILITY = (
    "device test: this is false on a TPU and on CPU ranks, so what depends on it differs there. Remove the test, or "
    'use devshim.device().type != "cpu".'
)
NO_PORTABLE_FORM = "not portable: {name} has no certain replacement. {cure}"
OTHER_FRAMEWORK = (
    "framework: this file uses {name}, which places the model and the data itself, so nothing was changed. "
    "docs/migration.md has devshim's form of each call."
)
NAME_TAKEN = "name: `{name}` means something else in this file, so nothing was changed. Rename it and run this again."
STAR_IMPORT = (
    "name: what `from {name} import *` brings in can't be resolved, and was not ported. Import the names one by one."
)
WRITTEN_CELL = "cell: the code in a %%{name} cell was not ported. Run `devshim migrate` on it as a script."
