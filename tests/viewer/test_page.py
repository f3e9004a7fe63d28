"""The page in a real Chromium."""

import json
import math
import shutil
import time

import commands
import httpx
import pytest
import tiny
from playwright.sync_api import expect, sync_playwright

from rolltree import load_config, viewer
from rolltree.chat.template import Chat
from rolltree.episodes import Episode, EpisodeStore, FinishReason, Origin, Session, Span
from rolltree.viewer.listing import Listing, Query

MARKUP = '</script><script>window.hit=1</script><img src=x onerror="window.hit=1">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
CHAT = Chat(tiny.tokenizer())


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def said(name, text, reward, finish=FinishReason.TERMINATED):
    image, words = tiny.picture(0), CHAT.codec.encode
    spans = [tiny.prompt(*words("Look:")), Span(Origin.IMAGE, (3, 3), image=image)]
    first = Session((*spans, tiny.sampled(*words(text), logprob=math.log(0.25))))
    last = Session((tiny.prompt(*words("Again")), tiny.sampled(*words(" é"))), memory=MARKUP)
    known = {"messages": ({"role": "assistant", "content": text},), "step_rewards": ({MARKUP: 1},)}
    return Episode(
        name, "g", (first, last), reward, finish, tokenizer=CHAT.codec.fingerprint, **known
    )


def add_step(run, step, episodes):
    EpisodeStore(run / "episodes").append(episodes, step)
    figures = {"step": step, "mean_reward": step / 8, "reward_parts": {MARKUP: 1}}
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(figures) + "\n")


@pytest.fixture
def run(tmp_path):
    run = tmp_path / "run"
    CHAT.tokenizer.save_pretrained(run / "model")
    (run / "run.json").write_text("{}")
    (run / "config.toml").write_text(load_config("qa", {"model.name": str(run)}).to_toml())
    cut = said("c", MARKUP, -1.0, FinishReason.MAX_TURNS)
    add_step(run, 1, [said("a", "the cat sat", 1.0), said("b", "the cat wait", 0.0), cut])
    return run


@pytest.fixture(params=["served", "file"])
def url(request, run, capsys):
    if request.param == "file":
        assert commands.run(capsys, "view", run, "--html", run / "all.html").code == 0
        yield (run / "all.html").as_uri()
    else:
        with viewer.serving([run]) as url:
            yield url


def test_an_episode_is_shown_as_the_model_saw_it_and_markup_stays_text(page, url):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(url + "#tab=episodes")
    expect(page.locator(".leaf")).to_have_text(["1", "0", "-1"])
    expect(page.locator(".node .small").nth(1)).to_contain_text("mean 0.5")
    page.locator(".leaf").last.click()
    expect(page.locator(".session .tokens")).to_have_text([f"Look:{MARKUP}", "Again é"])
    expect(page.locator(".memory")).to_contain_text(MARKUP)
    assert "probability 0.25" in page.locator(".session .sampled span").first.get_attribute("title")
    assert (
        page.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 84
    )
    assert page.evaluate("window.hit") is None
    assert all(address.startswith((url, "data:")) for address in fetched)


def test_filters_and_orders(page, url):
    page.goto(url + "#tab=episodes")
    names = page.locator(".entry b:nth-of-type(1)")
    page.select_option("[name=order]", "worst")
    expect(names).to_have_text(["c", "b", "a"])
    page.fill("[name=text]", "THE cat")
    expect(names).to_have_text(["b", "a"])
    page.fill("[name=least]", "0.5")
    expect(names).to_have_text(["a"])
    page.select_option("[name=finish]", "max_turns")
    expect(page.locator("#list")).to_have_text("No episodes.")


def test_the_page_follows_a_live_run_beside_another(page, run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    with viewer.serving([run, other]) as url:
        page.goto(url)
        rewards = page.locator("figure").first.locator(".readout b")
        expect(rewards).to_have_text(["0.125", "0.125"])
        add_step(run, 2, [said("d", "new", 1.0)])
        expect(rewards).to_have_text(["0.25", "0.125"], timeout=10_000)
        page.get_by_role("button", name="Episodes").click()
        expect(page.locator(".entry").first).to_contain_text("d")


def test_a_page_of_100000_episodes_reads_only_the_files_that_it_shows(run):
    add_step(run, 2, [said(str(n), "the cat", 1.0) for n in range(20)])
    for step in range(3, 5002):
        name = f"episodes/step-{step:08d}.parquet"
        (run / name).hardlink_to(run / "episodes/step-00000002.parquet")
    (run / "episodes/step-00000001.parquet").write_text("This would be an error, were it read.")
    started = time.process_time()
    found = Listing(run / "episodes").page(Query(page=1))
    assert (len(found["episodes"]), found["more"], time.process_time() - started < 1) == (50, 1, 1)


def test_bad_requests_and_folders(run, capsys):
    with viewer.serving(run) as url:
        assert httpx.get(url, headers={"host": "elsewhere.example"}).status_code == 400
        for path in ("0/episodes/episode?step=1&row=9", "0/episodes/episode?step=7&row=0", "3/x"):
            assert httpx.get(f"{url}/api/{path}").status_code in (404, 422)
        (run / "metrics.jsonl").write_text("not JSON\n")
        assert "metrics.jsonl, line 1" in httpx.get(f"{url}/api/runs").json()["detail"]
    done = commands.run(capsys, "view", run.parent)
    assert (done.code, "no run here" in done.err) == (2, True)
