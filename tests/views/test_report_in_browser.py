import shutil
from dataclasses import replace

import pytest
import tiny
from playwright.sync_api import sync_playwright

import interp_icl as icl

HOSTILE = ["</script><b>", "<!--<script>", "<img src=x onerror=alert(1)>"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_the_report_renders_offline_with_text_as_text(llama, tmp_path):
    prompts = icl.TextTask(icl.TextTask.builtin("antonym").pairs, HOSTILE[0]).prompts(llama, n=4, shots=2)
    report = icl.study_heads(llama, prompts, groups={HOSTILE[2]: tiny.all_heads(llama)[:2]}, top=2)
    attention = replace(report["attention"], tokens=HOSTILE + report["attention"].tokens[3:])
    replace(report, results=report.results | {"attention": attention, "again": attention}).save(tmp_path)
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True).new_page()
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.add_init_script(
            "window.drawn = []; CanvasRenderingContext2D.prototype.fillText = t => drawn.push(t)"
        )
        page.goto((tmp_path / "report.html").as_uri())
        views = page.locator("div[id^=attention-]")
        for view in (views.nth(0), views.nth(1)):
            view.locator("canvas").first.wait_for()
            assert all(name in view.inner_text() for name in attention.heads)
        assert page.locator(".tokens span").all_inner_texts()[:3] == HOSTILE
        page.wait_for_function("() => drawn.some(text => text.startsWith('</script><b>'))")
        assert HOSTILE[0] in page.inner_text("h1") and page.locator("b").count() == 0
        assert page.locator("header li").first.inner_text().startswith(report.findings()[0])
        links = page.locator("nav a")
        assert links.all_inner_texts() == page.locator("section > h2").all_inner_texts()
        assert (
            page.locator(f"{links.nth(1).get_attribute('href')} h2").inner_text() == report["heads"].title()
        )
        folded = page.locator("section details").first
        assert not folded.locator("table").is_visible()
        folded.locator("summary").click()
        assert folded.locator("table").is_visible()
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth > 0).length") == 6
        browser.close()
    assert problems == []
