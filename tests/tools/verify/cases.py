"""The programs with their arguments: those that are correct, and those with a fault and the words that must name it."""

import devshim

from . import programs

CORRECT = {
    "classifier": (programs.classifier,),
    "batch size that 3 divides": (programs.classifier, None, 24),
    "noise of every kind": (programs.noisy,),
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
    "never reduced": ((programs.classifier, "never reduced"), "Step 1 .*gradients are never reduced"),
    "mean of means": ((programs.classifier, "mean of means"), "Step 1 .*mean of means with the wrong weights"),
    "mean of means, 3 divides": ((programs.classifier, "mean of means", 24), "on 5 cpu ranks.*mean of means"),
    "summed loss": ((programs.classifier, "summed loss"), 'about 1/3 .*Pass op="sum"'),
    "not replicated": ((programs.classifier, "not replicated"), "drifted apart.*never went through devshim.replicate"),
    "plain DataLoader": ((programs.classifier, "not sharded"), "not sharded.*Loop over devshim.loader"),
    "shard=False": ((programs.classifier, "shard=False"), "not sharded.*shard=False"),
    "early clipping": ((programs.classifier, "early clipping"), r"clipped at \S*programs.py:\d+ before"),
    "scaled rate": ((programs.classifier, "scaled rate"), "learning rate is 0.03, and 0.01 .*scaled by"),
    "local metric": ((programs.classifier, "local metric"), "After step [34] .*prints .*covers one rank's samples"),
    "local scheduler": ((programs.classifier, "local scheduler"), "After step [34] .*ReduceLROnPlateau follows"),
    "early stop": ((programs.classifier, "early stop"), "Step [45] .*early stop follows one rank's metric"),
    "patient early stop": ((programs.classifier, "patient early stop"), "early stop.*covers one rank's samples"),
    "one rank stops": ((programs.classifier, "one rank stops"), "(?s)After step [34] .*MismatchError.*early stop"),
    "crash": (
        (programs.classifier, "crash"),
        r"(?s)fails at \S*programs.py:\d+ with KeyError: 'no such class'.*rank 1",
    ),
    "noisy mean of means": ((programs.noisy, "mean of means"), "Step 1 .*mean of means"),
    "logged local loss": ((programs.noisy, "local metric"), "prints .*covers one rank's samples"),
    "GAN, one never reduced": ((programs.gan, "never reduced"), "Step 1 .*gradients are never reduced"),
    "random indices, mean of means": ((programs.without_loader, "randint", "mean of means"), "mean of means"),
    "random indices, not split": ((programs.without_loader, "randint", "not sharded"), "not sharded.*randint.*split"),
    "each rank's own order": ((programs.without_loader, "randperm", "own order"), "randperm.*broadcast"),
    "by hand, never reduced": ((programs.by_hand, "never reduced"), "gradients are never reduced"),
    "by hand, not sharded": ((programs.by_hand, "not sharded"), "not sharded.*same samples"),
    "mean over tokens": ((programs.tokens, "mean of means"), "mean of means.*over tokens"),
    "not gathered": ((programs.contrastive, "not gathered"), "contrastive.*gather"),
    "forgot the model": ((programs.resumable, "model"), "forgot the model"),
    "forgot the optimizer": ((programs.resumable, "optimizer"), "forgot the optimizer"),
    "forgot the scheduler": ((programs.resumable, "scheduler"), "StepLR.*forgot the scheduler"),
    "forgot the loader": ((programs.resumable, "loader"), "forgot the loader"),
    "forgot the generators": ((programs.resumable, "generators"), "forgot the random generators"),
    "forgot the average": ((programs.diffusion, "average"), "AveragedModel.*forgot that model"),
    "repeated epochs": ((programs.resumable, "repeated epochs"), "steps are repeated"),
    "repeated step": ((programs.counting_steps, 0), "steps are repeated"),
    "skipped step": ((programs.counting_steps, 2), "steps are skipped"),
    "sharded mean of means": ((programs.sharded, "mean of means"), "unequal shares.*devshim.backward"),
    "no step": ((programs.no_step,), "takes no step"),
}

# Each run of a rank costs about half a second, so the test suite takes these cases, on these numbers of ranks.
# benchmarks/verify_table.py runs all of them, on the default number.
CORRECT_IN_SUITE = {"classifier": 3, "noise of every kind": 2, "GAN": 2, "resumable": 2, "per_rank": 2}
FAULTY_IN_SUITE = {
    **dict.fromkeys(["mean of means", "summed loss"], 3),
    **dict.fromkeys(["never reduced", "not replicated", "plain DataLoader", "shard=False", "early clipping"], 2),
    **dict.fromkeys(["local metric", "local scheduler", "patient early stop", "crash"], 2),
    **dict.fromkeys(["forgot the optimizer", "forgot the scheduler", "forgot the loader", "forgot the generators"], 1),
    **dict.fromkeys(["forgot the average", "skipped step", "no step"], 1),
}


def verify_case(case, steps, backends=("cpu",), nprocs=None):
    """With up to 19 steps, each pass has 3."""
    fn, *args = case
    return devshim.verify(fn, args, steps=steps, nprocs=nprocs, backends=backends, sharded=fn is programs.sharded)
