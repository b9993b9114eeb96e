"""Drawing onto the caller's axes."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text

import interp_icl as icl

STORED = sorted((Path(__file__).parent.parent / "stored").rglob("result.json"))


def values(**labels):
    shape = [len(names) for names in labels.values()]
    return icl.Values(torch.randn(*shape, 8, generator=torch.Generator().manual_seed(0)), labels)


def two_panels():
    return values(model=["a", "b"], layer=range(3), head=range(4))


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.parent.name)
def test_a_result_draws_in_its_own_half_and_touches_nothing_else(file):
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(12, 4), layout="constrained")
    style, figures, untouched = matplotlib.rcParams.copy(), pyplot.get_fignums(), right.get_children()
    assert icl.load_result(file.parent).plot(ax=left) is left
    assert pyplot.get_fignums() == figures and pyplot.gca() is right
    pyplot.close(figure)
    assert dict.__eq__(style, matplotlib.rcParams) and right.get_children() == untouched
    assert not figure.texts and not figure.legends and figure.get_size_inches().tolist() == [12, 4]
    assert all(axes.get_label() == "<colorbar>" for axes in figure.axes[2:])
    figure.draw_without_rendering()
    for panel in left.child_axes or [left]:
        assert panel.has_data() and panel.get_tightbbox().x1 < right.bbox.x0


def test_panels_divide_one_axes_or_take_one_each():
    result = two_panels()
    whole = Figure().subplots()
    result.plot(ax=whole)
    whole.figure.draw_without_rendering()
    first, second = whole.child_axes
    assert whole.bbox.x0 - 1 <= first.bbox.x0 < first.bbox.x1 < second.bbox.x0 < second.bbox.x1
    assert second.bbox.x1 <= whole.bbox.x1 + 1
    separate = Figure().subplots(2, 1)
    result.plot(ax=separate)
    for panels in (whole.child_axes, separate):
        np.testing.assert_allclose([axes.images[0].get_array() for axes in panels], result.mean)
        assert panels[0].images[0].get_clim() == panels[1].images[0].get_clim()


def test_wrong_axes_say_why():
    with pytest.raises(ValueError, match="2 panels, and ax holds 3"):
        two_panels().plot(ax=Figure().subplots(3))
    with pytest.raises(ValueError, match="must be a matplotlib Axes"):
        two_panels().plot(ax=Figure())


@pytest.mark.parametrize("labels", [{}, {"step": range(4)}, {"layer": range(2), "head": range(2)}])
def test_text_stays_text(labels):
    names = [r"$\nope$", "_hidden"]
    result = icl.join({name: values(**labels) for name in names}, r"$\axis$")
    for figure in (result.plot(), result.plot(ax=Figure().subplots()).figure):
        figure.draw_without_rendering()
        assert {r"\$\nope\$", "_hidden"} <= {text.get_text() for text in figure.findobj(Text)}
