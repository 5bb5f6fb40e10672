"""The programs with their arguments: those that are correct, and those with a fault and the words that must name it."""

import devshim

from . import programs

CORRECT = {
    "classifier": (programs.classifier,),
    "batch size that 3 divides": (programs.classifier, None, 24),
    "batch of 2": (programs.classifier, None, 2),
    "noise of every kind": (programs.noisy,),
    "unsynchronised batch norm": (programs.noisy, "unsynchronised"),
    "dataset with its own generator": (programs.noisy, "own"),
    "numbered runs": (programs.with_results, "numbered runs"),
    "metric in a name": (programs.arithmetic, "metric in a name"),
    "results": (programs.with_results,),
    "results that get worse": (programs.with_results, None, [0.9, 0.5, 0.6, 0.3, 0.2]),
    "mixup": (programs.mixup,),
    "GAN": (programs.gan,),
    "accumulation": (programs.accumulating,),
    "random indices": (programs.without_loader, "randint"),
    "broadcast order": (programs.without_loader, "randperm"),
    "update by hand": (programs.by_hand,),
    "padded tokens": (programs.tokens,),
    "per_rank": (programs.own_batches, "per_rank"),
    "DistributedSampler": (programs.own_batches, "DistributedSampler"),
    "own data": (programs.own_batches, "own data"),
    "contrastive": (programs.contrastive,),
    "resumable": (programs.resumable,),
    "counting steps": (programs.counting_steps, 1),
    "unseeded": (programs.unseeded,),
    "sharded": (programs.sharded,),
    "synchronised batch norm": (programs.synchronised_batch_norm,),
    "gradient penalty": (programs.gradient_penalty,),
    "diffusion": (programs.diffusion,),
    "folds": (programs.folds,),
    "sparse stream": (programs.sparse_stream,),
}

FAULTY = {
    "never reduced": ((programs.classifier, "never reduced"), "never reduced.*devshim.backward"),
    "mean of means": ((programs.classifier, "mean of means"), "Step 1 .*Leave weight= out of devshim.reduce_gradients"),
    "mean of means, last batch": ((programs.classifier, "mean of means", 24), "Step 3 .*Leave weight= out"),
    "mean of means, 3 divides": ((programs.classifier, "mean of means", 24, 96), "on 5 cpu ranks.*Leave weight= out"),
    "summed loss": ((programs.classifier, "summed loss"), 'Pass op="sum"'),
    "not replicated": ((programs.classifier, "not replicated"), "drifted apart.*never went through devshim.replicate"),
    "plain DataLoader": ((programs.classifier, "not sharded"), "not sharded.*Loop over devshim.loader"),
    "shard=False": ((programs.classifier, "shard=False"), "not sharded.*shard=False"),
    "early clipping": ((programs.classifier, "early clipping"), r"clipped at \S*programs.py:\d+ before"),
    "scaled rate": ((programs.classifier, "scaled rate"), "learning rate is 0.03 in place of 0.01.*scaled by"),
    "local metric": ((programs.classifier, "local metric"), "after step [34], .*covers one rank's samples"),
    "overwritten line": ((programs.classifier, "overwritten line"), 'in "loss [0-9.]+".*covers one rank\'s samples'),
    "local scheduler": ((programs.classifier, "local scheduler"), "ReduceLROnPlateau's metric.*one rank's samples"),
    "early stop": ((programs.classifier, "early stop"), "After step [34] .*early stop, depends on the ranks' shares"),
    "one rank stops": ((programs.classifier, "one rank stops"), "(?s)After step [34] .*MismatchError"),
    "crash": (
        (programs.classifier, "crash"),
        r"(?s)fails at \S*programs.py:\d+ with KeyError: 'no such class'.*rank 1",
    ),
    "noisy mean of means": ((programs.noisy, "mean of means"), "Step 1 .*Leave weight= out"),
    "logged local loss": ((programs.noisy, "local metric"), "covers one rank's samples"),
    "same NumPy noise": ((programs.noisy, "same NumPy seed"), r"numpy.random.normal\(\) at .* the same noise"),
    "same torch noise": ((programs.noisy, "same torch seed"), "the same noise.*devshim.seed"),
    "same augmentation": ((programs.noisy, "same dataset seed"), "the dataset at .* the same noise"),
    "mixup by randperm": ((programs.mixup, "randperm"), r"randperm\(\) at .* picks among [68] .* among 16.*gather"),
    "mixup by flip": ((programs.mixup, "flip"), "the model's input is not.*looks across the batch"),
    "centered layer": ((programs.arithmetic, "centered"), "its outputs are not: it looks across the batch"),
    "sum beside a mean": ((programs.arithmetic, "sum beside a mean"), "neither a mean nor a sum.*sum beside a mean"),
    "an occasional sum": ((programs.arithmetic, "an occasional sum"), "Step 4 .*sum beside a mean"),
    "labels of one rank": ((programs.arithmetic, "labels of one rank"), "labels.json lacks the line"),
    "sum over a constant": ((programs.arithmetic, "sum over a constant"), '(?s)"sum"'),
    "GAN, one never reduced": ((programs.gan, "never reduced"), "never reduced"),
    "random indices, mean of means": ((programs.without_loader, "randint", "mean of means"), "Leave weight= out"),
    "random indices, not split": ((programs.without_loader, "randint", "not sharded"), "not sharded.*split.*randint"),
    "each rank's own order": ((programs.without_loader, "randperm", "own order"), r"(?s)MismatchError.*split\(\)"),
    "by hand, never reduced": ((programs.by_hand, "never reduced"), "never reduced"),
    "by hand, not sharded": ((programs.by_hand, "not sharded"), "not sharded.*devshim.split"),
    "mean over tokens": ((programs.tokens, "mean of means"), "Leave op= out of devshim.backward"),
    "wrong weight": ((programs.tokens, "wrong weight"), "Leave weight= out of devshim.backward"),
    "reads the padding": ((programs.tokens, "reads the padding"), "padded to other lengths.*pack_padded_sequence"),
    "not gathered": ((programs.contrastive, "not gathered"), "compares samples.*gather"),
    "all ranks write": ((programs.with_results, "all ranks write"), r"log.txt has \d+ lines in place of"),
    "one rank's predictions": ((programs.with_results, "one rank's predictions"), "predictions.pt has other values"),
    "forgot the model": ((programs.resumable, "model"), "forgot the model"),
    "forgot the optimizer": ((programs.resumable, "optimizer"), "forgot the optimizer"),
    "forgot the scheduler": ((programs.resumable, "scheduler"), "StepLR.*forgot the scheduler"),
    "forgot the loader": ((programs.resumable, "loader"), "forgot the loader"),
    "forgot the generators": ((programs.resumable, "generators"), "forgot the random generators"),
    "forgot the average": ((programs.diffusion, "average"), "Resumed .* gives .*the checkpoint doesn't restore"),
    "forgot the best score": ((programs.with_results, "best"), "best.pt has other values.*a best score"),
    "forgot a best score that is beaten late": (
        (programs.with_results, "best", [0.9, 0.5, 0.6, 0.3, 0.2]),
        "best.pt (has other values|is written).*a best score",
    ),
    "forgot a counter": ((programs.with_results, "count"), "forgot something else.*a counter"),
    "forgot the history": ((programs.with_results, "history"), "history.json lacks the line"),
    "forgot a running total": ((programs.with_results, "total"), 'in mid-epoch.*in "loss .*a running total'),
    "truncated log": ((programs.with_results, "truncated log"), r"Resumed .*log.txt has \d+ lines? .*written over"),
    "repeated epochs": ((programs.resumable, "repeated epochs"), "steps are repeated"),
    "repeated step": ((programs.counting_steps, 0), "steps are repeated"),
    "skipped step": ((programs.counting_steps, 2), "steps are skipped"),
    "sharded mean of means": ((programs.sharded, "mean of means"), "equal weights.*devshim.backward"),
    "no step": ((programs.no_step,), "takes no step"),
}

# Each run of a rank costs about half a second, so the test suite takes these cases, on these numbers of ranks.
# benchmarks/verify_table.py runs all of them, on the number that verify chooses.
CORRECT_IN_SUITE = {"batch of 2": None, "noise of every kind": 2, "GAN": 2, "results": 2, "per_rank": 2}
FAULTY_IN_SUITE = {
    **dict.fromkeys(["mean of means", "summed loss"], 3),
    **dict.fromkeys(["never reduced", "plain DataLoader", "shard=False", "early clipping", "crash"], 2),
    **dict.fromkeys(["overwritten line", "local scheduler", "same NumPy noise", "mixup by randperm"], 2),
    **dict.fromkeys(["wrong weight", "reads the padding", "sum beside a mean", "one rank's predictions"], 2),
    **dict.fromkeys(["forgot the optimizer", "forgot the scheduler", "forgot the loader", "forgot the generators"], 1),
    **dict.fromkeys(["forgot the best score", "forgot a counter", "forgot a running total", "truncated log"], 1),
    **dict.fromkeys(["skipped step", "no step"], 1),
}


def verify_case(case, steps, backends=("cpu",), nprocs=None):
    """With up to 19 steps, each pass has 3."""
    fn, *args = case
    return devshim.verify(fn, args, steps=steps, nprocs=nprocs, backends=backends, sharded=fn is programs.sharded)
