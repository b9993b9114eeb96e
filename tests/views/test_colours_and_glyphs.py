import warnings

import pytest
import tiny
import torch
from matplotlib.text import Text

import interp_icl as icl
from interp_icl.views import glyphs


def cell_is_blue(result, cell):
    image = result.plot().axes[0].images[0]
    red, _, blue, _ = image.to_rgba(image.get_array()[cell])
    return blue > red


@pytest.mark.parametrize("metric", ["logprob", "kl"])
def test_what_helps_is_blue_in_every_map(llama, metric):
    prompts = tiny.prompts(llama)
    heads = icl.ablate_heads(llama, prompts, metric=metric)
    [most_needed] = heads.top(1)
    assert cell_is_blue(heads, most_needed) and cell_is_blue(heads.to_values(), most_needed)
    better = 1 if metric == "logprob" else -1
    for grid, helps in [
        (icl.patch_layers(llama, prompts, metric=metric), better),
        (icl.ablate_mlps(llama, prompts, metric=metric), -better),
    ]:
        [cell] = grid.top(1)
        assert cell_is_blue(grid, cell) == (helps * grid.mean[0][cell] > 0)


def drawn_labels(labels):
    """Matplotlib warns of each glyph that it lacks."""
    figure = icl.Values(torch.randn(len(labels), 8), {"word": labels}).plot()
    with warnings.catch_warnings(action="error"):
        figure._repr_png_()
    return [text.get_text() for text in figure.findobj(Text)]


def test_no_script_is_drawn_as_boxes():
    labels = ["кошка", "猫", "고양이", "बिल्ली", "قطة", "แมว", "🐈"]
    texts = drawn_labels(labels)
    assert "кошка" in texts
    assert all(label in texts or ascii(label)[1:-1] in texts for label in labels)


def test_another_installed_font_is_used_where_the_first_lacks_a_character():
    letter = "\N{MATHEMATICAL FRAKTUR CAPITAL A}"  # matplotlib's STIX fonts have it
    assert glyphs._family_with(letter) != "DejaVu Sans" and letter in drawn_labels([letter, "b"])


def test_a_character_in_no_font_is_spelt_out():
    assert "a\\U000e0fff" in drawn_labels(["a\U000e0fff", "b"])
