from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest

from semx.drawing import text
from semx.drawing.colors import WHITE

# In matplotlib's STIX font, but not in DejaVu Sans.
HIRAGANA_NO = "\N{HIRAGANA LETTER NO}"
STIX_PATH = Path(mpl.get_data_path(), "fonts/ttf/STIXGeneral.ttf")


@pytest.fixture(autouse=True)
def system_fonts(monkeypatch, tmp_path):
    (corrupt_path := tmp_path / "Sans-Regular.ttf").write_bytes(b"corrupt")
    paths = [str(corrupt_path), str(STIX_PATH)]
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: paths)
    text._find_system_font_file.cache_clear()
    yield
    text._find_system_font_file.cache_clear()


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Größe Việt машина", "Größe Việt машина"),
        (HIRAGANA_NO, HIRAGANA_NO),
        ("é猫", r"é\u732b"),
        ("\N{DEVANAGARI VOWEL SIGN AA}", r"\u093e"),
        ("a\nb\udcff", "a b "),
        ("a" * 40, "a" * 31 + "…"),
    ],
)
def test_format_class_name_returns_drawable_line(label, expected):
    assert text.format_class_name(label) == expected


def test_render_text_uses_system_font_for_missing_glyph():
    assert text.find_font_file(f"{HIRAGANA_NO} 0.95") == STIX_PATH
    glyph, missing_glyph = (text.render_text(char, 20, WHITE) for char in (HIRAGANA_NO, "\uffff"))
    assert glyph.min() < 100
    assert not np.array_equal(glyph, missing_glyph)
