"""Notes on files that every rank would write or download."""

import libcst as cst

from .. import messages
from ..analysis.program import Program
from ..analysis.ranks import XM, depends_on_rank, is_inside_context, runs_on_some_ranks
from ..analysis.syntax import argument, is_constant, string_value
from .note import Notes

_WRITING_FUNCTIONS = (
    *("numpy.save", "numpy.savez", "numpy.savez_compressed", "numpy.savetxt", "joblib.dump", "cv2.imwrite"),
    *("torchvision.utils.save_image", "matplotlib.pyplot.savefig", "imageio.imwrite", "imageio.mimsave"),
    *("shutil.copy", "shutil.copyfile", "shutil.move", "shutil.rmtree", "os.remove", "os.rename", "os.replace"),
    *("torch.utils.tensorboard.SummaryWriter", "tensorboardX.SummaryWriter", "wandb.init", "mlflow.start_run"),
    *("torch.onnx.export", "torch.jit.save", "safetensors.torch.save_file", "logging.FileHandler"),
)
_WRITING_METHODS = (
    "savefig",
    "to_csv",
    "to_parquet",
    "to_json",
    "save_pretrained",
    "write_text",
    "write_bytes",
    "push_to_hub",
)
_DOWNLOADS = (
    *("urllib.request.urlretrieve", "datasets.load_dataset", "torch.hub.load", "torch.hub.download_url_to_file"),
    *(
        "torch.hub.load_state_dict_from_url",
        "torchvision.datasets.utils.download_url",
        "wget.download",
        "gdown.download",
    ),
)


def written_files(program: Program) -> Notes:
    writes = [*program.calls(*_WRITING_FUNCTIONS), *program.method_calls(*_WRITING_METHODS)]
    for call in program.calls("open", "io.open", "gzip.open"):
        if set(string_value(argument(call, 1, "mode")) or "") & set("wax"):
            writes.append(call)
    for call in writes:
        if _runs_on_all_ranks(program, call):
            yield call, messages.FILE_WRITE
    for call in (*program.calls("os.mkdir", "os.makedirs"), *program.method_calls("mkdir")):
        is_tolerant = argument(call, 2, "exist_ok") or program.tree.enclosing(call, cst.Try)
        if not is_tolerant and _runs_on_all_ranks(program, call):
            yield call, messages.MAKE_FOLDER


def checkpoints(program: Program) -> Notes:
    for call in program.calls("torch.save", f"{XM}.save"):
        if runs_on_some_ranks(program, call):
            yield call, messages.GUARDED_SAVE
        elif _runs_on_all_ranks(program, call):
            yield call, messages.PLAIN_SAVE
    for call in program.calls("torch.load"):
        if not argument(call, 1, "map_location"):
            yield call, messages.PLAIN_LOAD


def downloads(program: Program) -> Notes:
    for call in program.tree.all(cst.Call):
        option = argument(call, None, "download")
        if (option is None or is_constant(option, "False")) and program.callee(call) not in _DOWNLOADS:
            continue
        if _runs_on_all_ranks(program, call) and not is_inside_context(program, call, "devshim.main_first"):
            yield call, messages.DOWNLOAD


def _runs_on_all_ranks(program: Program, call: cst.Call) -> bool:
    if runs_on_some_ranks(program, call) or any(depends_on_rank(program, arg) for arg in call.args):
        return False
    # Where the program spawns its ranks, the code outside of all functions runs once, in their parent.
    return not (program.calls("devshim.spawn") and program.tree.enclosing(call, cst.FunctionDef) is None)
