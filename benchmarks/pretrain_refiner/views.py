"""Training views of one fixed size: augmented photographs, with objects pasted into groups."""

from dataclasses import dataclass

import cv2
import numpy as np

# 24x18 tokens. A larger view would cost more than it adds.
VIEW_SIZE = np.array([336, 252])
# An object with less of its area visible is ignored.
MIN_VISIBLE_FRACTION = 0.4
_GRAB_CUT_SIZE = 96


@dataclass
class View:
    """An RGB image, with its objects' (n, 4) boxes, class indices and ignore flags."""

    pixels: np.ndarray
    boxes: np.ndarray
    classes: np.ndarray
    is_ignored: np.ndarray

    @classmethod
    def from_background(cls, pixels: np.ndarray) -> View:
        return cls(pixels, np.empty((0, 4)), np.empty(0, int), np.empty(0, bool))

    def add_objects(self, boxes: np.ndarray, classes: np.ndarray, is_ignored: np.ndarray) -> None:
        self.boxes = np.vstack([self.boxes, boxes])
        self.classes = np.append(self.classes, classes).astype(int)
        self.is_ignored = np.append(self.is_ignored, is_ignored).astype(bool)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def cut_out_objects(photograph: View) -> list[tuple[int, np.ndarray]]:
    """Return the class and the RGBA sprite of each large object that GrabCut separates."""
    sprites = []
    for box, class_index in zip(
        photograph.boxes[~photograph.is_ignored],
        photograph.classes[~photograph.is_ignored],
        strict=True,
    ):
        x0, y0, x1, y1 = box.astype(int)
        if min(x1 - x0, y1 - y0) < 40:
            continue
        margin = int(0.2 * max(x1 - x0, y1 - y0))
        left, top = max(x0 - margin, 0), max(y0 - margin, 0)
        crop = photograph.pixels[top : y1 + margin, left : x1 + margin]
        inside = np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
        labels = np.full(crop.shape[:2], cv2.GC_BGD, np.uint8)
        labels[inside] = cv2.GC_PR_FGD
        size = (_GRAB_CUT_SIZE, _GRAB_CUT_SIZE)
        labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST)
        if (labels == cv2.GC_BGD).mean() < 0.1:
            continue
        cv2.setRNGSeed(0)
        thumbnail = cv2.resize(crop, size, interpolation=cv2.INTER_AREA)
        cv2.grabCut(thumbnail, labels, None, None, None, 3, cv2.GC_INIT_WITH_MASK)
        mask = cv2.medianBlur((labels & 1) * np.uint8(255), 5)
        mask = cv2.resize(mask, crop.shape[1::-1])[inside]
        mask_extent = np.array(cv2.boundingRect((mask > 127).astype(np.uint8))[2:])
        if mask.mean() > 0.25 * 255 and (mask_extent > 0.85 * np.array(mask.shape[::-1])).all():
            sprites.append((int(class_index), np.dstack([crop[inside], mask])))
    return sprites


def crop_photograph(
    photograph: View, size: np.ndarray, max_zoom: float, rng: np.random.Generator
) -> View:
    """Return a random window of `photograph`, possibly mirrored, resized to `size`."""
    image_size = np.array(photograph.pixels.shape[1::-1])
    extent = size * np.exp(rng.normal(0, 0.08, 2))
    zoom = max(sample_log_uniform(rng, max_zoom**-0.7, max_zoom), 1)
    extent = (extent * (image_size / extent).min() / zoom).astype(int).clip(min=2)
    corner = rng.integers(image_size - extent + 1)
    window = photograph.pixels[corner[1] :, corner[0] :][: extent[1], : extent[0]]
    interpolation = cv2.INTER_AREA if extent[0] > size[0] else cv2.INTER_CUBIC
    pixels = cv2.resize(window, size.tolist(), interpolation=interpolation)
    unclipped_boxes = (photograph.boxes - np.tile(corner, 2)) * np.tile(size / extent, 2)
    boxes = unclipped_boxes.clip(0, np.tile(size, 2))
    if rng.random() < 0.5:
        pixels = pixels[:, ::-1].copy()
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    fractions = compute_areas(boxes) / compute_areas(unclipped_boxes)
    is_ignored = photograph.is_ignored | (fractions < MIN_VISIBLE_FRACTION)
    is_visible = compute_areas(boxes) > 16
    return View(pixels, boxes[is_visible], photograph.classes[is_visible], is_ignored[is_visible])


def transform_sprite(sprite: np.ndarray, size: float, angle: float) -> np.ndarray:
    """Scale an RGBA `sprite` to `size`, rotate it by `angle` degrees, and crop it to its mask."""
    factor = size / np.sqrt(sprite.shape[0] * sprite.shape[1])
    extent = np.maximum(np.rint(np.array(sprite.shape[1::-1]) * factor), 4).astype(int)
    sprite = cv2.resize(sprite, extent.tolist(), interpolation=cv2.INTER_AREA)
    side = int(np.hypot(*extent)) + 2
    matrix = cv2.getRotationMatrix2D((extent / 2).tolist(), angle, 1)
    matrix[:, 2] += (side - extent) / 2
    alpha = cv2.warpAffine(sprite[..., 3], matrix, (side, side))
    colors = cv2.warpAffine(sprite[..., :3], matrix, (side, side), borderMode=cv2.BORDER_REPLICATE)
    x, y, width, height = cv2.boundingRect((alpha >= alpha.max() / 2).astype(np.uint8))
    return np.dstack([colors, alpha])[y : y + height, x : x + width]


def paste_sprite(view: View, sprite: np.ndarray, center: np.ndarray, max_occlusion: float) -> bool:
    """Draw `sprite` and append its box, unless it would hide too much of itself or of an object."""
    extent = np.array(sprite.shape[1::-1])
    corner = np.rint(center - extent / 2).astype(int)
    box = np.append(corner, corner + extent).clip(0, np.tile(VIEW_SIZE, 2))
    overlaps = np.minimum(view.boxes[:, 2:], box[2:]) - np.maximum(view.boxes[:, :2], box[:2])
    occlusions = overlaps.clip(min=0).prod(axis=1) / compute_areas(view.boxes)
    if compute_areas(box[None])[0] < 0.5 * extent.prod() or (occlusions > max_occlusion).any():
        return False
    x0, y0, x1, y1 = box
    sprite = sprite[y0 - corner[1] : y1 - corner[1], x0 - corner[0] : x1 - corner[0]]
    x, y, width, height = cv2.boundingRect((sprite[..., 3] > 127).astype(np.uint8))
    if width * height < 16:
        return False
    alpha = sprite[..., 3:] / np.float32(255)
    window = view.pixels[y0:y1, x0:x1]
    window[:] = window * (1 - alpha) + sprite[..., :3] * alpha
    view.add_objects(np.array([x, y, x + width, y + height]) + np.tile(box[:2], 2), [-1], [False])
    return True


def sample_adjacent_center(
    box: np.ndarray, sprite: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a center at which `sprite` touches or overlaps `box`."""
    angle = rng.uniform(0, 2 * np.pi)
    distances = (box[2:] - box[:2] + sprite.shape[1::-1]) / 2 * rng.uniform(0.55, 1.15)
    return (box[:2] + box[2:]) / 2 + distances * (np.cos(angle), np.sin(angle))


def distort_colors(pixels: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Apply a random color transform, blur and JPEG compression."""
    saturation = np.clip(1 + rng.normal(0, 0.5 * strength), 0, 2)
    matrix = saturation * np.eye(3) + (1 - saturation) / 3
    matrix *= np.exp(rng.normal(0, 0.1 * strength, (3, 1)) + rng.normal(0, 0.25 * strength))
    offsets = 128 * (1 - matrix.sum(axis=1)) + rng.normal(0, 15 * strength)
    pixels = cv2.transform(pixels, np.column_stack([matrix, offsets]))
    if rng.random() < 0.4 * strength:
        pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.4, 1.6))
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 98))]
    return cv2.imdecode(cv2.imencode(".jpg", pixels, quality)[1], cv2.IMREAD_COLOR)


def make_photograph_view(
    photographs: list[View], sprites: list[tuple[int, np.ndarray]], rng: np.random.Generator
) -> View:
    """Return a crop or a 2x2 mosaic of `photographs`, in which some objects have new neighbors."""
    is_mosaic = rng.random() < 0.25
    split = (VIEW_SIZE * rng.uniform(0.38, 0.62, 2)).astype(int) if is_mosaic else VIEW_SIZE
    view = View.from_background(np.empty((*VIEW_SIZE[::-1], 3), np.uint8))
    for x0, x1 in [(0, split[0]), (split[0], VIEW_SIZE[0])][: 1 + is_mosaic]:
        for y0, y1 in [(0, split[1]), (split[1], VIEW_SIZE[1])][: 1 + is_mosaic]:
            photograph = photographs[rng.integers(len(photographs))]
            crop = crop_photograph(photograph, np.array([x1 - x0, y1 - y0]), 1.7, rng)
            view.pixels[y0:y1, x0:x1] = crop.pixels
            view.add_objects(crop.boxes + np.tile([x0, y0], 2), crop.classes, crop.is_ignored)
    for _ in range(rng.integers(2, 9) if len(view.boxes) and rng.random() < 0.35 else 0):
        index = rng.integers(len(view.boxes))
        class_index, box = view.classes[index], view.boxes[index]
        if class_sprites := [sprite for label, sprite in sprites if label == class_index]:
            size = np.clip(np.sqrt(compute_areas(box[None])[0]) * rng.uniform(0.6, 1.1), 24, 220)
            sprite = class_sprites[rng.integers(len(class_sprites))][:, :: rng.choice([1, -1])]
            sprite = transform_sprite(sprite, size, rng.normal(0, 8))
            if paste_sprite(view, sprite, sample_adjacent_center(box, sprite, rng), 0.45):
                view.classes[-1] = class_index
    view.pixels = distort_colors(view.pixels, 0.6, rng)
    return view
