"""The torch layers against pytorch-crf and ``gradcheck``, and the tutorial that uses them."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from torchcrf import CRF

from semx.factors import InvalidModelError, InvalidOptionError, potts_grid
from semx.inference.differentiable.torch_layers import (
    ChainCRF,
    ChainDistribution,
    ModelDistribution,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_inputs(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("tag_count", [2, 9, 37])
def test_chain_crf_matches_pytorch_crf(tag_count, dtype, tolerance):
    reference, crf = CRF(tag_count, batch_first=True).to(dtype), ChainCRF(tag_count).to(dtype)
    crf.load_state_dict(reference.state_dict())
    emissions = torch.randn(12, 4, tag_count, dtype=dtype).transpose(0, 1).requires_grad_()
    tags, weights = torch.randint(tag_count, (4, 12)), torch.randn(4, dtype=dtype)
    mask = torch.arange(12) < torch.tensor([[12], [1], [7], [2]])
    distribution = crf(emissions, mask)
    actual, expected = distribution.compute_nll(tags), -reference(emissions, tags, mask, "none")
    torch.testing.assert_close(
        (actual, torch.autograd.grad(actual @ weights, [emissions, *crf.parameters()])),
        (
            expected,
            torch.autograd.grad(
                expected @ weights,
                [emissions, *(getattr(reference, name) for name, _ in crf.named_parameters())],
            ),
        ),
        atol=tolerance,
        rtol=tolerance,
    )
    paths = [row[row >= 0].tolist() for row in distribution.decode()]
    assert paths == reference.decode(emissions, mask)


def test_chain_distribution_passes_gradcheck():
    def evaluate(*inputs):
        distribution = ChainDistribution(*inputs, lengths=[3, 2])
        nll = distribution.compute_nll([[0, -100, 1], [2, 2, 7]])
        return distribution.compute_log_z(), distribution.compute_marginals(), nll

    assert torch.autograd.gradcheck(evaluate, make_inputs((2, 3, 3), (2, 2, 3, 3), 3, 3))


@pytest.mark.parametrize("options", [{}, {"method": "trbp", "tol": 1e-13}])
def test_model_distribution_passes_gradcheck(options):
    model = potts_grid(2, 2, 3, 0.5)

    def evaluate(*inputs):
        distribution = ModelDistribution(model, *inputs, **options)
        nll = distribution.compute_nll(torch.tensor([[0, 1, 2, 0], [1, 1, 0, 0]]))
        return distribution.compute_log_z(), distribution.compute_marginals(), nll

    assert torch.autograd.gradcheck(evaluate, make_inputs((2, 4, 3), (3, 3)), fast_mode=True)


def test_chain_crf_constraints_hold_and_have_no_gradient():
    allowed = torch.tensor([[1, 1, 0], [1, 1, 1], [1, 1, 1]], dtype=torch.bool)
    crf = ChainCRF(3, allowed_transitions=allowed, allowed_starts=[True, True, False])
    distribution = crf(torch.randn(50, 6, 3, dtype=torch.bfloat16))
    tags = distribution.decode()
    assert allowed[tags[:, :-1], tags[:, 1:]].all()
    assert (tags[:, 0] != 2).all()
    loss = distribution.compute_nll(tags)
    loss *= 2
    loss.sum().backward()
    assert loss.dtype == torch.float32
    assert ((crf.transitions.grad != 0) == allowed).all()
    with pytest.raises(InvalidModelError, match=r"allowed_ends must be a bool array of shape \(3,"):
        ChainCRF(3, allowed_ends=[0, 0, -1e4])


def test_distribution_create_graph_raises():
    inputs = make_inputs((1, 2, 2), (2, 2))
    with pytest.raises(InvalidOptionError, match="create_graph"):
        torch.autograd.grad(ChainDistribution(*inputs).compute_log_z(), inputs, create_graph=True)


def test_neural_crf_tutorial_claims_hold(monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    tutorial = runpy.run_path(ROOT / "tutorials/12_neural_crf.py")
    errors, invalid_fractions = tutorial["error_rates"], tutorial["invalid_fractions"]
    assert errors["CRF"] < errors["Softmax"] / 2
    assert invalid_fractions["CRF"] == 0 < 0.5 < invalid_fractions["Softmax"]
    assert tutorial["grid_error"] < tutorial["pixel_error"] / 2
    plt.close("all")


def test_torch_page_examples_run():
    blocks = (ROOT / "docs/inference/torch.md").read_text("utf-8").split("```python\n")[1:]
    namespace = {}
    for block in blocks:
        exec(block.partition("```")[0], namespace)
    assert namespace["crf"].transitions.grad.any()
    assert namespace["table"].grad.any()
