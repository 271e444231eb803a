"""Applying the refinement network to boxes."""

import numpy as np

from semx.boxes import get_edge_scales
from semx.refinement.network import OUTPUT_COUNT, RefinementNetwork
from semx.refinement.regions import RegionSampler

# An output of 1 moves an edge by this fraction of the box's side.
OFFSET_SCALE = 0.2
# In box sides. It is below 0.5, so that opposite edges cannot cross.
MAX_OFFSET = 0.45
# In pixels. Clipping to the image leaves a box at least this wide and high.
_MIN_BOX_SIDE = 2.0
# The feature maps of this many regions fit in the processor's cache.
_BATCH_SIZE = 8


def clip_boxes(boxes: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Clip (n, 4) `boxes` to an image of (width, height), keeping their areas positive."""
    min_extent = np.minimum(_MIN_BOX_SIDE, image_size)
    top_left = boxes[:, :2].clip(0, image_size - min_extent)
    return np.hstack([top_left, boxes[:, 2:].clip(top_left + min_extent, image_size)])


def decode_offsets(outputs: np.ndarray) -> np.ndarray:
    """Return the (n, 4) offsets of the edges, in box sides."""
    return (OFFSET_SCALE * outputs[:, :4]).clip(-MAX_OFFSET, MAX_OFFSET)


def refine_boxes(
    network: RefinementNetwork, sampler: RegionSampler, evidence: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the refined (n, 4) `boxes` of one class, and the logits of their qualities.

    A quality is 0 up to an IoU of 0.3 with an object of the class, and 1 from an IoU of 0.9.
    """
    boxes = clip_boxes(boxes, sampler.image_size)
    outputs = np.empty((len(boxes), OUTPUT_COUNT))
    for start in range(0, len(boxes), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        outputs[rows] = network.compute_outputs(sampler.sample_channels(evidence, boxes[rows]))
    # Extreme weights in a model file can overflow, and the kernels index with these boxes.
    outputs[~np.isfinite(outputs)] = 0
    refined_boxes = boxes + decode_offsets(outputs) * get_edge_scales(boxes)
    return clip_boxes(refined_boxes, sampler.image_size), outputs[:, 5]
