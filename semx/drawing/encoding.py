"""Drawings as files."""

import cv2
import numpy as np


def encode_png(image: np.ndarray) -> bytes:
    """Return the PNG file of an 8-bit RGB `image`."""
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
