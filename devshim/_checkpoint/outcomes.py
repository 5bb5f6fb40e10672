"""Makes one rank's failure everyone's, so that all ranks leave `save` and `load` in the same way."""

from .._runtime import Call, RankContext


def first_error(context: RankContext, call: Call, own_error: Exception | None) -> Exception | None:
    """Agree on `call`, and return the error of the lowest rank that has one."""
    lowest = context.channel.all_reduce(call, own_error, _lowest_error)
    if lowest is None:
        return None
    rank, error = lowest
    return own_error if rank == context.rank else error  # The original still has its traceback.


def raise_on_all_ranks(context: RankContext, call: Call, own_error: Exception | None) -> None:
    if error := first_error(context, call, own_error):
        raise error


def _lowest_error(errors: list[Exception | None]) -> tuple[int, Exception] | None:
    return next(((rank, error) for rank, error in enumerate(errors) if error is not None), None)
