"""Text in any script: drawn with an installed font that has it, or else spelt out as code points."""

from collections.abc import Sequence
from functools import cache

from matplotlib import font_manager
from matplotlib.text import Text

_BUNDLED = "DejaVu Sans"
_ONLY_BOXES = "Last Resort"  # it has every character, as a box that names only the script


@cache
def _family_with(character: str) -> str | None:
    """The name of an installed font that has a character."""

    def preference(font: font_manager.FontEntry) -> tuple[bool, bool, bool, str]:
        return font.name != _BUNDLED, font.weight != 400, "Sans" not in font.name, font.name

    upright = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    for font in sorted(upright, key=preference):
        if not font.name.startswith(_ONLY_BOXES) and ord(character) in _characters(font.fname):
            return font.name
    return None


@cache
def _characters(file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(file).get_charmap())
    except OSError:  # matplotlib's list of fonts outlives a font that was removed
        return frozenset()


def drawable(text: str) -> str:
    """With each character that no installed font has as its code point, so that no two look alike."""
    return "".join(
        letter if letter.isascii() or _family_with(letter) else ascii(letter)[1:-1] for letter in text
    )


def add_fonts(texts: Sequence[Text]) -> None:
    """Let some texts fall back on the fonts that any of them needs. Ticks take each other's words."""
    letters = {letter for text in texts for letter in text.get_text() if not letter.isascii()}
    families = sorted({family for letter in letters if (family := _family_with(letter))})
    for text in texts if families else ():
        text.set_fontfamily([*text.get_fontfamily(), *families])
