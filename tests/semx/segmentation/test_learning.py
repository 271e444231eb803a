import numpy as np

from semx.segmentation.fragments import Fragments
from semx.segmentation.learning import merge_fragments


def make_fragments(label, cell_values, mask_value):
    cells = np.float16(cell_values)[:, None]
    return Fragments(label, cells, np.full(cells.shape, mask_value, np.uint8), True)


def test_merge_fragments_corrected_mask_replaces_previous_one():
    previous = make_fragments("cat", [1, 2], 0), make_fragments("dog", [3], 0)
    cat, dog = merge_fragments(previous, [make_fragments("cat", [2, 4], 255)])
    assert dict(zip(cat.cells.flat, cat.masks.flat, strict=True)) == {1: 0, 2: 255, 4: 255}
    assert dog is previous[1]
