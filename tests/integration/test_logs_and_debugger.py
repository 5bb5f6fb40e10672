"""A rank's log records and its `breakpoint()` reach the caller."""

import builtins
import importlib
import logging
import sys
import threading
import time
from bdb import BdbQuit

import pytest
import torch
from torch.utils.data import DataLoader

import devshim
from devshim._launch import debugger

from support.worlds import World, on, script

CPU1, CPU2 = World("cpu", 1), World("cpu", 2)


class Records(logging.Handler):
    def __init__(self, level=logging.NOTSET):
        super().__init__(level)
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def messages(self):
        return sorted(record.getMessage() for record in self.records)


@pytest.fixture
def logger(request):
    """A logger of this test's own."""
    logger = logging.getLogger(f"app{id(request)}")
    logger.setLevel(logging.INFO)
    yield logger
    for handler in list(logger.handlers):
        logger.removeHandler(handler)
        handler.close()


@on("cpu2 threads2")
def test_each_record_reaches_each_of_the_callers_handlers_once(world, logger, tmp_path, caplog, capsys):
    file_handler = logging.FileHandler(tmp_path / "log.txt", encoding="utf-8")
    file_handler.setFormatter(logging.Formatter("%(rank)d %(name)s %(levelname)s %(message)s"))
    logger.addHandler(file_handler)
    logger.addHandler(errors := Records(logging.ERROR))
    quiet = logger.getChild("quiet")
    quiet.propagate = False
    quiet.addHandler(apart := Records())
    quiet.addFilter(lambda record: "filtered" not in record.getMessage())

    def work(rank):
        logging.basicConfig()
        logger.debug("below the level")
        logger.getChild("data").info("é %s", rank)
        logger.error("bad %d", rank)
        quiet.info("apart")
        quiet.info("filtered")

    world.spawn(work)
    lines = [f"{rank} {logger.name}{rest} {rank}" for rank in range(2) for rest in (" ERROR bad", ".data INFO é")]
    assert sorted((tmp_path / "log.txt").read_text("utf-8").splitlines()) == lines
    assert (errors.messages(), apart.messages()) == (["bad 0", "bad 1"], ["apart", "apart"])
    assert sorted(caplog.messages) == ["bad 0", "bad 1", "é 0", "é 1"]
    assert "bad" not in capsys.readouterr().err


def test_awkward_records_arrive_even_from_a_rank_that_then_fails(logger):
    logger.addHandler(handler := Records())

    def collate(samples):
        logger.info("from a loader worker")
        return samples

    def work(_):
        lock = threading.Lock()
        logger.info("holds %s at 100%%", lock, extra={"lock": lock, "loss": torch.ones(1)})
        logger.info({"step": 1})
        try:
            {}["key"]
        except KeyError:
            logger.exception("failed")
        list(DataLoader([1], num_workers=1, collate_fn=collate))
        for number in range(1000):
            logger.info("%d", number)
        raise OverflowError

    with pytest.raises(OverflowError):
        CPU1.spawn(work)
    first, structured, failed, *others = sorted(handler.records, key=lambda record: record.created)
    assert first.getMessage().startswith("holds <unlocked") and first.getMessage().endswith("at 100%")
    assert "lock" in first.lock and first.loss.tolist() == [1] and structured.msg == {"step": 1}
    assert failed.exc_info[0] is KeyError and '{}["key"]' in logging.Formatter().format(failed)
    assert [record.getMessage() for record in others] == ["from a loader worker", *map(str, range(1000))]


def test_a_handler_that_a_module_adds_on_import_writes_each_line_once(logger, tmp_path, monkeypatch, capsys):
    text = f"""
        import logging
        logger = logging.getLogger({logger.name!r})
        logger.setLevel(logging.ERROR)
        logger.addHandler(logging.StreamHandler())
        logger.addHandler(logging.FileHandler({str(tmp_path / "log.txt")!r}))
        def work(rank): logger.info("a line")
    """
    script(tmp_path, text, "logs_on_import.py")
    monkeypatch.syspath_prepend(tmp_path)
    work = importlib.import_module("logs_on_import").work
    logger.setLevel(logging.INFO)
    CPU1.spawn(work)
    assert (tmp_path / "log.txt").read_text() == "a line\n" and capsys.readouterr().err.count("a line") == 1


@pytest.fixture
def type_in(monkeypatch):
    """Makes `input()` give each rank's pdb these commands. A number among them is a pause. Returns who was asked."""

    def type_in(commands_by_rank):
        asked = []

        def fake_input(prompt):
            (rank,) = [rank for rank in commands_by_rank if prompt == f"[rank {rank}] (Pdb) "]
            asked.append(rank)
            if not commands_by_rank[rank]:
                raise EOFError
            if not isinstance(commands_by_rank[rank][0], str):
                time.sleep(commands_by_rank[rank].pop(0))
            return commands_by_rank[rank].pop(0)

        monkeypatch.setattr(builtins, "input", fake_input)
        return asked

    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    return type_in


@on("cpu2 threads2")
def test_ranks_take_turns_in_pdb_and_nobody_times_out(world, type_in, capsys):
    def work(rank):
        values = [rank]
        breakpoint()
        values.append(10)
        return devshim.reduce(sum(values), "sum")

    # From Python 3.13 on, pdb stops on the line of `breakpoint()` and not on the next, so `n` would differ.
    to_last_line = f"until {work.__code__.co_firstlineno + 4}"
    asked = type_in({rank: [to_last_line, "p values", "values.append(100)", 1.3, "c"] for rank in range(2)})
    assert world.spawn(work, timeout=1) == [221, 221]
    assert asked in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)
    out = capsys.readouterr().out
    assert "[0, 10]\n" in out and "[1, 10]\n" in out


def test_stepping_over_a_collective_passes_the_turn(type_in, monkeypatch):
    def work(rank):
        __import__("pdb").set_trace()
        total = devshim.reduce(rank, "sum")
        return total

    monkeypatch.setattr(debugger, "_STEP_SECONDS", 0.2)
    type_in({rank: ["n", "n", "c"] for rank in range(2)})
    assert CPU2.spawn(work) == [1, 1]


def test_the_end_of_input_quits_and_a_rank_has_no_input_of_its_own(type_in):
    def work(_):
        with pytest.raises(EOFError, match="no standard input"):
            list(sys.stdin)
        breakpoint()
        return 1

    type_in({0: []})
    with pytest.raises(BdbQuit):
        CPU1.spawn(work)
