"""A linear-chain CRF in semx and in pytorch-crf: training step and Viterbi decoding, on one thread.

A training step is the negative log-likelihood and its backward pass, in float32. Sequence lengths
are uniform between half the padded length and all of it. Needs the `oracle` extra.
"""

import argparse
import itertools
import timeit
from collections.abc import Callable
from time import process_time

import torch
from markdown_table import print_header, print_row
from torchcrf import CRF

from semx.inference.differentiable.torch_layers import ChainCRF

# (batch size, padded length)
SHAPES = ((1, 2), (1, 10), (1, 200), (32, 50), (1024, 5), (64, 200))
TAG_COUNTS = (5, 20, 100)
# Each function runs for about this long, and at least twice.
TARGET_SECONDS = 0.15


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the minimum CPU time of one call."""
    times = timeit.repeat(function, timer=process_time, repeat=2, number=1)
    run_count = int(TARGET_SECONDS / max(times[1], 1e-4))
    return 1e3 * min(
        times + timeit.repeat(function, timer=process_time, repeat=run_count, number=1)
    )


def compare_layers(batch_size: int, length: int, tag_count: int) -> list[float]:
    """Return the times of semx and pytorch-crf and their ratio, for training and for decoding."""
    reference, crf = CRF(tag_count, batch_first=True), ChainCRF(tag_count)
    crf.load_state_dict(reference.state_dict())
    emissions = torch.randn(batch_size, length, tag_count, requires_grad=True)
    tags = torch.randint(tag_count, (batch_size, length))
    lengths = torch.randint(length // 2, length + 1, (batch_size,))
    lengths[0] = length
    mask = torch.arange(length) < lengths[:, None]
    losses = [
        lambda: crf(emissions, mask).compute_nll(tags).sum(),
        lambda: -reference(emissions, tags, mask),
    ]
    decoders = [lambda: crf(emissions, mask).decode(), lambda: reference.decode(emissions, mask)]
    training_times = [measure_milliseconds(lambda loss=loss: loss().backward()) for loss in losses]
    with torch.no_grad():
        torch.testing.assert_close(losses[0](), losses[1](), rtol=1e-4, atol=0)
        decoding_times = list(map(measure_milliseconds, decoders))
    return [
        value
        for times in (training_times, decoding_times)
        for value in (*times, times[1] / times[0])
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    columns = "semx (ms)", "pytorch-crf (ms)", "Ratio"
    print_header(
        "Tags",
        "Batch",
        "Length",
        f"Training: {columns[0]}",
        *columns[1:],
        f"Decoding: {columns[0]}",
        *columns[1:],
    )
    for tag_count, shape in itertools.product(TAG_COUNTS, SHAPES):
        print_row(tag_count, *shape, *compare_layers(*shape, tag_count))


if __name__ == "__main__":
    main()
