"""Rendering a line of text in any script."""

import contextlib
import functools
import importlib.util
import math
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from semx.drawing.colors import Color, get_text_color

# Longer class names are truncated, so that they do not span the image.
_MAX_NAME_LENGTH = 32
# The height of a line, the position of its baseline and its padding on each side, in font sizes.
_LINE_HEIGHT = 1.2
_BASELINE = 0.93
_PADDING = 0.15
# Control characters, line separators, and the surrogates of a file name that is not UTF-8.
_BLANK_CATEGORIES = ("Cc", "Zl", "Zp", "Cs")
# A noncharacter, which every font draws as its missing glyph.
_NONCHARACTER = "\uffff"
# Glyphs are compared at this size, at which different ones have different bitmaps.
_PROBE_FONT_SIZE = 16
# The entries of each cache; enough for every score of several classes and font sizes.
_CACHE_SIZE = 4096


@functools.lru_cache(_CACHE_SIZE)
def format_class_name(label: str) -> str:
    """Return `label` as one short line that an installed font can draw."""
    name = replace_missing_glyphs(label)
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"


def replace_missing_glyphs(text: str) -> str:
    """Return `text` as one line that an installed font can draw.

    Without such a font, characters become escapes such as ``\\u732b``, which unlike the missing
    glyph still distinguish classes.
    """
    line = "".join(
        " " if unicodedata.category(char) in _BLANK_CATEGORIES else char for char in text
    )
    if find_font_file(line) is not None:
        return line
    return "".join(char if _has_default_glyph(char) else ascii(char)[1:-1] for char in line)


def find_font_file(text: str) -> Path | None:
    """Return DejaVu Sans, or else a system font that has all glyphs of `text`, or else None."""
    if all(map(_has_default_glyph, text)):
        return _find_default_font_file()
    # Callers append numbers to a name, which must not start another search.
    return _find_system_font_file(frozenset(text + "0123456789.: …"))


@functools.lru_cache(_CACHE_SIZE)
def measure_text(text: str, font_size: int) -> tuple[int, int]:
    """Return the (width, height) of the array that `render_text` returns."""
    text_width = _load_font(find_font_file(text), font_size).getlength(text)
    return math.ceil(text_width + 2 * _PADDING * font_size), round(_LINE_HEIGHT * font_size)


def get_text_origin(font_size: int) -> tuple[int, int]:
    """Return the (x, y) of the baseline's left end in the array that `render_text` returns."""
    return round(_PADDING * font_size), round(_BASELINE * font_size)


@functools.lru_cache(_CACHE_SIZE // 4)
def render_text(text: str, font_size: int, background: Color) -> np.ndarray:
    """Return a read-only RGB array of `text`, in black or white on `background`."""
    patch = Image.new("RGB", measure_text(text, font_size), background)
    origin = get_text_origin(font_size)
    font = _load_font(find_font_file(text), font_size)
    ImageDraw.Draw(patch).text(origin, text, get_text_color(background), font, anchor="ls")
    return np.asarray(patch)


@functools.lru_cache(64)
def _load_font(path: Path | None, font_size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path or _find_default_font_file(), font_size)


@functools.cache
def _find_default_font_file() -> Path:
    """Return matplotlib's DejaVu Sans without importing matplotlib, which is slow."""
    spec = importlib.util.find_spec("matplotlib")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'matplotlib'", name="matplotlib")
    return Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"


@functools.lru_cache(_CACHE_SIZE)
def _has_default_glyph(char: str) -> bool:
    if char.isascii():
        return True
    # Without shaping, which would add a base character to a combining mark.
    font = _load_font(None, _PROBE_FONT_SIZE).font_variant(layout_engine=ImageFont.Layout.BASIC)
    missing_glyph = np.array(font.getmask(_NONCHARACTER))
    return not np.array_equal(np.array(font.getmask(char)), missing_glyph)


@functools.lru_cache(_CACHE_SIZE)
def _find_system_font_file(chars: frozenset[str]) -> Path | None:
    from matplotlib.font_manager import findSystemFonts, get_font

    # Sans-serif regular faces come first.
    paths = sorted(
        findSystemFonts(), key=lambda path: ("Sans" not in path, "Reg" not in path, path)
    )
    for path in paths:
        # FreeType rejects corrupt files, and bitmap fonts at sizes that they lack.
        with contextlib.suppress(OSError, RuntimeError):
            font = get_font(path)
            if font.scalable and all(font.get_char_index(ord(char)) for char in chars):
                return Path(path)
    return None
