"""The layout of a circuit of edges, its static figure, and its interactive view in a browser."""

import itertools
import re
import shutil
from dataclasses import replace

import made_circuits
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from playwright.sync_api import expect, sync_playwright

import interp_icl as icl
from interp_icl.results import edge_pictures
from interp_icl.views.placing import BOX_HEIGHT
from interp_icl.views.scene import scene_of
from interp_icl.views.style import BLUE, ORANGE
from interp_icl.views.wiring import Station, Wire, ends_of

HOSTILE = ["</script><b>", "<!--<script>", "<img src=x onerror=alert(1)>", r"$\nope$"]
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def circuit():
    return made_circuits.circuit()


@pytest.fixture(scope="module")
def small():
    return made_circuits.circuit((3, 3, 3), size=20)


def test_only_keys_and_values_change_role():
    def wire(writer, reader, port, role, effect=1.0):
        return Wire(writer, reader, port, role, effect, True)

    wires = [
        wire("m0", "a1.h0", "v", 0),
        wire("m0", "a1.h0", "q", 1, 0.1),
        wire("a1.h0", "m1", "", 0, 0.5),
        wire("a1.h0", "logits", "", 2, -2.0),
        wire("m0", "a1.h1", "k", 1),
        wire("m0", "a1.h0", "k", 3),
    ]
    assert [stop.role for _, stop in ends_of(wires, 3)] == [2, 1, 0, 2, 1, 3]
    assert ends_of(wires, 3)[0][0] == Station("m0", 0)


@pytest.mark.parametrize("heads", [(12,) * 12, (9,) * 30])
def test_nodes_never_touch_and_every_edge_runs_up_between_its_own_nodes(heads):
    wiring = edge_pictures.view(made_circuits.circuit(heads)).wiring
    for size in (1, 20, 200, 1000):
        scene = scene_of(wiring, size)
        assert sorted(line.rank for line in scene.lines) == list(range(size))
        for one, other in itertools.combinations(scene.nodes, 2):
            assert abs(one.x - other.x) >= (one.width + other.width) / 2 or abs(one.y - other.y) > BOX_HEIGHT
        for line in scene.lines:
            wire = wiring.wires[line.rank]
            start, *_, stop = line.points
            assert stop[1] < start[1]
            for name, (x, y) in ((wire.writer, start), (wire.reader, stop)):
                boxes = [node for node in scene.nodes if node.name == name]
                assert any(abs(x - box.x) <= box.width / 2 + 1 and abs(y - box.y) < 20 for box in boxes)
        assert size > 200 or scene.width < 900


def test_the_figure_colours_edges_by_whether_they_help(small):
    def boldest(result):
        return to_hex(result.plot().axes[0].collections[-1].get_edgecolor()[-1])

    falling = replace(small, effects=-torch.ones(20, 8))
    assert boldest(falling) == BLUE.lower()
    assert boldest(replace(falling, settings=small.settings | {"lower_is_better": True})) == ORANGE.lower()
    unclear = replace(small, effects=torch.tensor([-3.0, 2.0]).repeat(20, 4))
    assert boldest(unclear) not in (BLUE.lower(), ORANGE.lower())


def test_the_figure_draws_other_sizes_and_stays_in_the_callers_axes(small):
    left, right = Figure((12, 5), layout="constrained").subplots(1, 2)
    assert replace(small, roles=HOSTILE[1:]).plot(left, size=7) is left
    assert small.plot_curve(right) is right
    left.figure.draw_without_rendering()
    assert len(left.collections[-1].get_paths()) == 7 and left.get_tightbbox().x1 < right.bbox.x0
    with pytest.raises(ValueError, match="size must be between 1 and"):
        small.plot(size=10**6)


def test_a_deep_model_with_a_long_prompt_makes_a_small_page():
    deep = made_circuits.circuit((9,) * 30)
    long = replace(deep, patterns=torch.rand(270, 120, 120), tokens=["word"] * 120)
    assert len(long._repr_html_()) < 3.2e6


@pytest.fixture
def opened(tmp_path):
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True).new_page()
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))

        def open_page(html):
            (tmp_path / "page.html").write_text(html, encoding="utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield open_page
        browser.close()
    assert problems == []


@needs_chromium
@pytest.mark.parametrize("where", ["report", "notebook"])
def test_two_views_work_apart_offline_with_text_as_text(circuit, opened, where):
    hostile = replace(
        circuit,
        roles=HOSTILE[:3],
        tokens=HOSTILE + circuit.tokens[4:],
        promoted=[HOSTILE] * len(circuit.shown_heads),
        settings=circuit.settings | {"metric": HOSTILE[0]},
    )
    if where == "report":
        page = opened(icl.Report("Two", {"one": hostile, "other": hostile}, "one").to_html())
    else:
        page = opened('<meta charset="utf-8">' + hostile._repr_html_() + hostile._repr_html_())
    first, second = (page.locator(".icl-circuit").nth(number) for number in (0, 1))
    expect(second.locator(".wire")).to_have_count(200)

    first.locator("input").fill("0")
    smallest = circuit.curve().iloc[0]
    expect(first.locator(".wire")).to_have_count(int(smallest["size"]))
    expect(first.locator(".readout")).to_contain_text(f"faithfulness{smallest['faithfulness']:.2f} [")
    expect(first.locator(".readout")).to_contain_text(f"KL{smallest['kl']:.3g} [")
    expect(first.locator(".chart")).to_have_count(2)
    expect(second.locator(".wire")).to_have_count(200)

    own_edges = sum(bool(re.search(r"a5\.h5\b", edge)) for edge in circuit.edges)
    second.locator('[data-node="a5.h5"]').first.hover()
    expect(second.locator(".wire.lit")).to_have_count(own_edges)
    second.locator('[data-node="a5.h5"]').first.click()
    expect(second.locator(".details")).to_contain_text("Kind: induction")
    expect(second.locator(".edges .row")).to_have_count(own_edges)
    expect(second.locator(".attention canvas")).to_be_visible()
    assert second.locator(".token").all_text_contents()[:8] == HOSTILE * 2
    shades = second.locator(".prompt .token").evaluate_all(
        "spans => spans.map(span => span.style.background)"
    )
    opacities = [float(shade.rpartition(",")[2].strip(" )")) for shade in shades]
    pattern = circuit.patterns[circuit.shown_heads.index([5, 5])]
    assert opacities == pytest.approx((0.55 * pattern[-1]).tolist(), abs=0.01)
    expect(first.locator(".lit, canvas")).to_have_count(0)
    assert page.locator("b, .icl-circuit img").count() == 0

    second.locator("button").click()
    expect(second.locator(".chart")).to_have_count(2)


@needs_chromium
def test_a_view_needs_no_attention_effects_or_faithfulness(small, opened):
    bare = replace(small, patterns=None, tokens=[], effects=None, empty=small.intact.flip(0))
    page = opened('<meta charset="utf-8">' + bare._repr_html_())
    expect(page.locator(".panel")).to_contain_text("No faithfulness")
    page.locator('[data-node^="a"]').first.click()
    expect(page.locator(".details")).to_contain_text("estimated")
    expect(page.locator(".details")).to_contain_text("does not hold this head's attention")
