"""Exact and approximate inference as differentiable torch operations.

The computation runs on the CPU in float64, on ``torch.get_num_threads()`` threads. Results have
the device of the inputs, and are float64 if any input is, otherwise float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.validation import check_integers, to_float_array
from semx.inference.differentiable.chains import ChainBatch
from semx.inference.differentiable.models import ModelBatch
from semx.inference.differentiable.outputs import Output

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note('The torch layers need the torch extra: pip install -e ".[torch]"')
    raise

_NUMPY_FLOAT_DTYPES = (torch.float32, torch.float64)


class _Distribution:
    """Connects the outputs of a numpy `batch` to the autograd graph of its `inputs`."""

    def __init__(self, batch: ChainBatch | ModelBatch, inputs: Sequence[Any]) -> None:
        self._batch = batch
        self._inputs = [value if torch.is_tensor(value) else None for value in inputs]
        tensors = [value for value in self._inputs if value is not None]
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        self._dtype = torch.float64 if is_double else torch.float32
        self._device = tensors[0].device if tensors else None

    def compute_log_z(self) -> torch.Tensor:
        """Return each sample's log partition function, with shape ``(batch,)``."""
        return self._attach_output(self._batch.compute_log_z())

    def compute_marginals(self) -> torch.Tensor:
        """Return each variable's distribution, with a batch axis and the shape of the unaries."""
        return self._attach_output(self._batch.compute_marginals())

    def compute_nll(self, labels: Any) -> torch.Tensor:
        """Return each sample's negative log-likelihood of `labels`, with shape ``(batch,)``.

        `labels` has a row of state indices for each sample. A negative label is summed out.
        """
        return self._attach_output(self._batch.compute_nll(_to_array(labels)))

    def decode(self) -> torch.Tensor:
        """Return each sample's most probable states, as int64; -1 at a masked position."""
        return torch.as_tensor(self._batch.decode(), device=self._device)

    def _attach_output(self, output: Output) -> torch.Tensor:
        value = torch.from_numpy(output.value).to(self._device, self._dtype)
        return _PrecomputedFunction.apply([value], output.compute_gradients, *self._inputs)


class ChainDistribution(_Distribution):
    """A batch of linear-chain conditional random fields, solved exactly.

    Parameters
    ----------
    emissions : (batch, length, tags) tensor
        Like all the potentials, these are logarithms, and ``-inf`` is a hard zero.
    transitions : (tags, tags), (batch, tags, tags) or (batch, length - 1, tags, tags) tensor
        Rows belong to the earlier position. The batch and length axes may have size 1.
    start_transitions, end_transitions : (tags,) tensors, optional
        Added to the emissions of a sequence's first and last position.
    mask : (batch, length) bool tensor, optional
        False at the positions to skip, which may be anywhere. Their emissions are ignored.
    lengths : (batch,) integers, optional
        An alternative to `mask`, for sequences that are padded at the end.
    """

    def __init__(
        self,
        emissions: torch.Tensor,
        transitions: torch.Tensor,
        start_transitions: torch.Tensor | None = None,
        end_transitions: torch.Tensor | None = None,
        *,
        mask: Any = None,
        lengths: Any = None,
    ) -> None:
        inputs = emissions, transitions, start_transitions, end_transitions
        emission_array, *arrays = map(_to_array, (*inputs, mask, lengths))
        if not torch.is_tensor(emissions):
            emission_array = to_float_array(emissions, "emissions")
        batch = ChainBatch(emission_array, *arrays, thread_count=torch.get_num_threads())
        super().__init__(batch, inputs)


class ModelDistribution(_Distribution):
    """A batch of copies of a `FactorModel`, each with tensors added to its log-potentials.

    Parameters
    ----------
    model : FactorModel
        The structure, and the log-potentials that are not learned, such as hard zeros.
    log_unary : tensor, optional
        Shaped as ``model.log_unary``, or ``(variables, states)``.
    log_tables : tensor, optional
        Shaped as ``model.log_tables``, as the one table that all factors share, or as a stack of
        the tables. Either tensor is shared by the samples, unless it has a leading batch axis.
    method : {"exact", "ctrw", "trbp", "bp", "mean-field"}
        The gradients are those of the values that the method returns.
    **options
        The fields of `Options`, and those of the backend.
    """

    def __init__(
        self,
        model: FactorModel,
        log_unary: torch.Tensor | None = None,
        log_tables: torch.Tensor | None = None,
        method: str = "exact",
        **options: Any,
    ) -> None:
        inputs = log_unary, log_tables
        options = {"threads": torch.get_num_threads(), **options}
        batch = ModelBatch(model, _to_array(log_unary), _to_array(log_tables), method, **options)
        super().__init__(batch, inputs)


class ChainCRF(torch.nn.Module):
    """A linear-chain CRF with learned transitions, which start at zero.

    Calling it on emissions returns their `ChainDistribution`.

    Parameters
    ----------
    tag_count : int
    allowed_transitions : (tags, tags) bool array, optional
    allowed_starts, allowed_ends : (tags,) bool arrays, optional
        Hard constraints, such as those of a BIO tagging scheme. They are not in the state dict.
    """

    def __init__(
        self,
        tag_count: int,
        *,
        allowed_transitions: Any = None,
        allowed_starts: Any = None,
        allowed_ends: Any = None,
    ) -> None:
        super().__init__()
        check_integers(tag_count=tag_count)
        self.transitions = torch.nn.Parameter(torch.zeros(tag_count, tag_count))
        self.start_transitions = torch.nn.Parameter(torch.zeros(tag_count))
        self.end_transitions = torch.nn.Parameter(torch.zeros(tag_count))
        for name, values, shape in (
            ("allowed_transitions", allowed_transitions, (tag_count, tag_count)),
            ("allowed_starts", allowed_starts, (tag_count,)),
            ("allowed_ends", allowed_ends, (tag_count,)),
        ):
            self.register_buffer(name, _validate_constraint(values, name, shape), persistent=False)

    def forward(
        self, emissions: torch.Tensor, mask: Any = None, lengths: Any = None
    ) -> ChainDistribution:
        """Return the distribution of ``(batch, length, tags)`` `emissions`."""
        return ChainDistribution(
            emissions,
            _apply_constraint(self.transitions, self.allowed_transitions),
            _apply_constraint(self.start_transitions, self.allowed_starts),
            _apply_constraint(self.end_transitions, self.allowed_ends),
            mask=mask,
            lengths=lengths,
        )


class _PrecomputedFunction(torch.autograd.Function):
    """An autograd node for a value that is already computed, and its numpy gradient function."""

    @staticmethod
    def forward(
        context: Any,
        values: list[torch.Tensor],
        compute_gradients: Callable[..., Any],
        *inputs: Any,
    ) -> torch.Tensor:
        # The value arrives in a list, since autograd would return a tensor argument as a view.
        context.compute_gradients = compute_gradients
        context.devices = [None if tensor is None else tensor.device for tensor in inputs]
        return values[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InvalidOptionError(
                "create_graph=True is not supported; for the second derivative of log Z, "
                "differentiate compute_marginals()"
            )
        arrays = context.compute_gradients(np.asarray(_to_array(gradient), np.float64))
        # Autograd converts each gradient to the dtype of its input.
        gradients = [
            torch.from_numpy(array).to(device) if is_needed else None
            for array, device, is_needed in zip(
                arrays, context.devices, context.needs_input_grad[2:], strict=True
            )
        ]
        return None, None, *gradients


def _to_array(value: Any) -> Any:
    """Convert a tensor to numpy, without a copy where possible. Other values pass through."""
    if not torch.is_tensor(value):
        return value
    if value.is_floating_point() and value.dtype not in _NUMPY_FLOAT_DTYPES:
        value = value.float()
    return value.numpy(force=True)


def _validate_constraint(values: Any, name: str, shape: tuple[int, ...]) -> torch.Tensor | None:
    if values is None:
        return None
    array = to_float_array(_to_array(values), name)
    if array.shape != shape or not np.isin(array, (0, 1)).all():
        raise InvalidModelError(
            f"{name} must be a bool array of shape {shape}, got {array.shape} with values from "
            f"{array.min(initial=0):g} to {array.max(initial=0):g}"
        )
    return torch.from_numpy(array.astype(bool))


def _apply_constraint(parameter: torch.Tensor, allowed_mask: torch.Tensor | None) -> torch.Tensor:
    return parameter if allowed_mask is None else parameter.where(allowed_mask, -torch.inf)
