"""The memory limit on the message passing that `auto` runs."""

from semx.factors.errors import IntractableError
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.message_passing.memory import predict_array_bytes, predict_peak_bytes


def has_message_memory(analysis: ModelAnalysis, copy_count: int) -> bool:
    """Return whether `copy_count` sets of messages fit the memory limit."""
    return (
        analysis.options.memory_limit is None
        or predict_peak_bytes(analysis.model, copy_count) <= analysis.working_memory_limit
    )


def check_message_memory(analysis: ModelAnalysis, copy_count: int) -> None:
    """Raise `IntractableError` unless `copy_count` sets of messages fit the memory limit."""
    if analysis.options.memory_limit is not None:
        _check_memory(analysis, predict_peak_bytes(analysis.model, copy_count), "message passing")


def check_array_memory(analysis: ModelAnalysis) -> None:
    """Raise `IntractableError` if the memory limit is too low even to select a solver."""
    _check_memory(analysis, predict_array_bytes(analysis.model), "the analysis of the model")


def reserve_message_memory(analysis: ModelAnalysis, copy_count: int) -> None:
    """Apply `check_message_memory`, and leave the other solvers only the rest of the limit."""
    check_message_memory(analysis, copy_count)
    if analysis.options.memory_limit is not None:
        analysis.reserve_memory(predict_peak_bytes(analysis.model, copy_count))


def _check_memory(analysis: ModelAnalysis, byte_count: float, description: str) -> None:
    if byte_count > analysis.working_memory_limit:
        raise IntractableError(
            f"{description} needs about {byte_count:.0f} bytes, and memory_limit is "
            f"{analysis.options.memory_limit:.0f}"
        )
