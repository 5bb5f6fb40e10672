"""Turns dropout off in a call of one of torch's functions. Its masks can't be shared out, as other draws can."""

from typing import Any

_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_dropout",
    "feature_alpha_dropout",
)
# The position and the name of the argument that turns it on. That of a recurrent layer is its only float.
_SWITCHES: dict[str, tuple[int | None, str]] = {
    **dict.fromkeys(_DROPOUTS, (1, "p")),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (None, "dropout")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    "rrelu": (3, "training"),
}
WITH_DROPOUT = frozenset(_SWITCHES)


def without_dropout(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Return the new arguments, or None if the call has no dropout."""
    position, keyword = _SWITCHES[name]
    if position is None:
        position = next((index for index, value in enumerate(args) if isinstance(value, float)), len(args))
    value = args[position] if position < len(args) else kwargs.get(keyword)
    if not value or kwargs.get("training") is False:
        return None
    if position < len(args):
        return (*args[:position], type(value)(0), *args[position + 1 :]), kwargs
    return args, kwargs | {keyword: type(value)(0)}
