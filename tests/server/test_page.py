"""The page, in Chromium."""

import json
import os
import re
import shutil
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import tiny
from tests.documents import pages
from tests.families.whisper import babble
from tests.media.makers import make_wav, video_bytes
from tests.server.running import CHAT, data_url, encoded, serving, until

PNG = encoded(tiny.picture(64, 40))
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# Playwright already turns Chromium's other background traffic off.
FLAGS = ["--disable-gpu", "--disable-quic"]

DROP = """([name, type, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
COPY = """(bytes) => navigator.clipboard.write([
  new ClipboardItem({ "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }) }),
])"""
# The number of stored turns, once every write that has begun has ended.
STORED = """() => new Promise((resolve) => {
  indexedDB.open("inlaid /").onsuccess = ({ target: { result } }) => {
    const counting = result.transaction("turns").objectStore("turns").count();
    counting.onsuccess = () => resolve(counting.result);
  };
})"""

expect.set_options(timeout=60_000)


class Chat:
    """The page as a user drives it. `steering` is added to its requests, to tame a random model."""

    def __init__(self, page, url):
        self.page, self.sent = page, []
        self.steering = {"max_tokens": 8, "ignore_eos": True}
        self.question, self.error = page.get_by_label("Question"), page.locator("#error")
        self.attachments, self.turns = page.locator("#attachments figure"), page.locator("article")
        self.answer = self.turns.last.locator(".answer")
        self.timings = self.turns.last.locator(".timings")
        page.route(f"{url}{CHAT}", self._steer)
        page.goto(url)

    def _steer(self, route):
        self.sent.append(body := route.request.post_data_json)
        route.continue_(post_data=json.dumps(body | self.steering))

    def answer_once_with(self, *events):
        body = "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)
        self.page.route(f"**{CHAT}", lambda route: route.fulfill(body=body), times=1)

    def drop(self, name, media_type, data):
        self.page.evaluate(DROP, [name, media_type, list(data)])

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def copied(self):
        self.turns.last.get_by_role("button", name="Copy").click()
        expect(self.turns.last.get_by_role("button", name="Copied")).to_be_visible()
        return self.page.evaluate("navigator.clipboard.readText()")

    def downloaded(self, name):
        with self.page.expect_download() as download:
            self.press(f"Download {name}")
        assert download.value.suggested_filename == name
        return download.value.path().read_bytes().decode()

    def begin(self, text):
        self.question.fill(text)
        self.question.press("Enter")

    def ask(self, text):
        self.begin(text)
        expect(self.page.locator("#send")).to_be_visible()


def saying(**delta):
    return {"choices": [{"delta": delta}]}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("there is no chromium on PATH; on Debian, apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Every test also fails on a script error, a breach of the policy or a request elsewhere."""
    urls, faults = [], []

    def open_page(server):
        own = f"{server.url}/", f"blob:{server.url}/", "data:"
        page.on("request", lambda request: urls.append((request.url, own)))
        return Chat(page, server.url)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda note: "Policy" in note.text and faults.append(note.text))
        yield open_page
    assert urls
    assert [url for url, own in urls if not url.startswith(own)] == []
    assert faults == []


@pytest.fixture
def chat(visit, server):
    chat = visit(server)
    expect(chat.page.get_by_role("option")).to_have_count(4)
    return chat


def test_a_dropped_picture_a_follow_up_and_a_new_chat(chat, server):
    chat.drop("blotches.png", "image/png", PNG)
    expect(chat.attachments.locator("img")).to_have_js_property("naturalWidth", 64)
    chat.ask("What is it?")
    [asked], url = chat.sent[0]["messages"], data_url(PNG, "image/png")
    assert asked["content"] == [
        {"type": "image_url", "image_url": {"url": url, "filename": "blotches.png"}},
        {"type": "text", "text": "What is it?"},
    ]
    reply = server.call(CHAT, {"messages": [asked]} | chat.steering).json
    said, prompt = reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]
    assert chat.copied() == said["content"].strip() != ""
    expect(chat.timings).to_contain_text(re.compile(rf"first token \d.*8 generated · {prompt} pro"))
    expect(chat.attachments).to_have_count(0)

    chat.ask("Sure?")
    assert chat.sent[1]["messages"] == [asked, said, {"role": "user", "content": "Sure?"}]
    expect(chat.timings).to_contain_text(re.compile(r", [1-9]\d* cached"))

    chat.press("New chat")
    chat.ask("Hello")
    assert chat.sent[2]["messages"] == [{"role": "user", "content": "Hello"}]
    expect(chat.turns).to_have_count(1)


def test_a_dropped_pdf(chat):
    chat.drop("two.pdf", "application/pdf", pdf := pages.lines("One", "Two"))
    chat.ask("Read it.")
    (part, _), url = chat.sent[0]["messages"][0]["content"], data_url(pdf, "application/pdf")
    assert part == {"type": "file", "file": {"file_data": url, "filename": "two.pdf"}}
    expect(chat.timings).to_contain_text("8 generated")


def test_a_pasted_picture_and_a_picked_video_in_low_detail(chat):
    chat.page.evaluate(COPY, list(PNG))
    chat.question.press("ControlOrMeta+V")
    expect(chat.attachments).to_have_count(1)
    film = video_bytes([tiny.picture(48, 48, seed) for seed in range(2)], fps=1)
    with chat.page.expect_file_chooser() as chooser:
        chat.press("Attach")
    chooser.value.set_files({"name": "film.mp4", "mimeType": "video/mp4", "buffer": film})
    expect(chat.attachments.locator("video")).to_have_count(1)
    chat.press("Settings")
    chat.page.get_by_label("Detail").select_option("low")
    chat.press("Done")
    chat.ask("")
    picture, video = chat.sent[0]["messages"][0]["content"]
    assert picture["image_url"]["detail"] == "low"
    assert video["video_url"] == {
        "url": data_url(film, "video/mp4"),
        "max_frames": 8,
        "filename": "film.mp4",
    }
    expect(chat.timings).to_contain_text("8 generated")


def test_an_answer_streams_until_it_is_stopped(chat, server, endless):
    chat.page.get_by_label("Model").select_option(str(endless))
    chat.steering = {"ignore_eos": True}
    chat.begin("Go on")
    expect(chat.timings).to_contain_text(re.compile(r"\d tokens/s"))
    so_far = chat.answer.text_content()
    expect(chat.answer).not_to_have_text(so_far)
    chat.press("Stop")
    expect(chat.timings).to_contain_text("stopped")
    assert len(chat.copied()) >= len(so_far.strip())
    until(lambda: server.metric("inlaid_running") == 0)


def test_a_recording_is_transcribed(chat, client, whisper):
    chat.page.get_by_label("Model").select_option(str(whisper.folder))
    chat.ask("the")
    expect(chat.error).to_contain_text("attach a recording")
    chat.drop("talk.wav", "audio/wav", sound := make_wav(babble(2), 16_000))
    chat.press("Send")
    expect(chat.timings).to_contain_text("took")
    hear = partial(
        client.audio.transcriptions.create, model=str(whisper.folder), file=sound, prompt="the"
    )
    assert chat.copied() == chat.downloaded("talk.txt") == hear().text != ""
    for kind in "srt", "vtt":
        assert chat.downloaded(f"talk.{kind}") == hear(response_format=kind)


def test_a_recording_in_a_chat_is_transcribed_for_the_next_question(chat):
    chat.drop("talk.wav", "audio/wav", make_wav(babble(2), 16_000))
    chat.ask("")
    heard = chat.copied()
    assert heard
    assert chat.sent == []
    chat.ask("Who speaks?")
    content = f"Transcript of talk.wav:\n{heard}\n\nWho speaks?"
    assert chat.sent[0]["messages"] == [{"role": "user", "content": content}]


def test_a_pdf_is_read_beside_its_pages(chat):
    def with_headings(route):
        """The random model reads nothing that could be checked."""
        body, read = route.fetch().text(), r'("index": (\d), "markdown": )"(\\.|[^"\\])*"'
        route.fulfill(body=re.sub(read, r'\1"# Page \2"', body))

    chat.page.route("**/v1/ocr", with_headings)
    chat.drop("two.pdf", "application/pdf", pages.lines("One", "Two"))
    chat.press("Read pages")
    expect(chat.turns.locator(".sheet h1")).to_have_text(["Page 0", "Page 1"])
    for sheet in chat.turns.locator(".sheet").all():
        expect(sheet.locator("img")).not_to_have_js_property("naturalWidth", 0)
        picture, heading = sheet.locator("img").bounding_box(), sheet.locator("h1").bounding_box()
        assert picture["x"] + picture["width"] < heading["x"]
    assert chat.downloaded("two.md") == "# Page 0\n\n# Page 1"
    chat.ask("And?")
    assert (
        chat.sent[0]["messages"][0]["content"] == "Text of two.pdf:\n# Page 0\n\n# Page 1\n\nAnd?"
    )


def test_a_bad_file_among_several_is_named_and_the_others_stay(chat, whisper):
    chat.drop("good.png", "image/png", PNG)
    chat.drop("bad.png", "image/png", b"not a picture at all")
    chat.ask("Compare.")
    expect(chat.error).to_contain_text("bad.png")
    for name in "good.png", "bad.png":
        chat.press(f"Remove {name}")

    chat.page.get_by_label("Model").select_option(str(whisper.folder))
    for name, sound in {"a": babble(1), "b": None, "c": babble(2)}.items():
        chat.drop(
            f"{name}.wav", "audio/wav", b"noise" if sound is None else make_wav(sound, 16_000)
        )
    chat.ask("")
    expect(chat.error).to_contain_text("b.wav")
    expect(chat.turns.locator(".note h2")).to_have_text(["a.wav", "c.wav"])
    expect(chat.attachments.locator("figcaption")).to_have_text(["b.wav"])


def test_progress_is_shown_until_the_first_token(chat, server, endless):
    chat.page.get_by_label("Model").select_option(str(endless))
    chat.begin("x" * 150_000)
    expect(chat.page.get_by_role("status")).to_contain_text(re.compile(r"Reading · \d+%"))
    chat.press("Stop")
    expect(chat.turns).to_have_count(0)
    until(lambda: server.metric("inlaid_running") == 0)
    assert "/page/" not in server.log
    chat.ask("Hello")
    expect(chat.page.get_by_role("status")).to_have_count(0)


def test_a_double_click_sends_once(chat):
    chat.question.fill("Hello")
    chat.page.locator("#send").dblclick()
    expect(chat.timings).to_contain_text("8 generated")
    assert len(chat.sent) == 1


def test_a_reload_keeps_the_conversation_and_its_settings_until_a_new_chat(chat):
    chat.press("Settings")
    chat.page.get_by_label("System message").fill("Be brief.")
    chat.page.get_by_label("Most tokens").fill("5")
    chat.page.keyboard.press("Enter")
    chat.steering = {"ignore_eos": True}
    chat.drop("blotches.png", "image/png", PNG)
    chat.drop("talk.wav", "audio/wav", make_wav(babble(1), 16_000))
    chat.ask("What is it?")
    expect(chat.timings).to_contain_text("5 generated")
    shown = chat.turns.inner_text()
    chat.page.evaluate(STORED)

    chat.page.reload()
    expect(chat.turns.locator("img")).to_have_js_property("naturalWidth", 64)
    assert chat.turns.inner_text() == shown
    chat.ask("Sure?")
    assert chat.sent[1]["messages"][:2] == chat.sent[0]["messages"]
    assert chat.sent[1]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert chat.sent[1]["max_tokens"] == 5

    chat.press("New chat")
    assert chat.page.evaluate(STORED) == 0


def test_a_picture_is_enlarged_by_keyboard(chat):
    chat.drop("blotches.png", "image/png", PNG)
    chat.page.get_by_role("button", name="Enlarge blotches.png").press("Enter")
    enlarged = chat.page.get_by_role("dialog").locator("img")
    assert enlarged.bounding_box()["width"] > 0.9 * chat.page.viewport_size["width"]
    chat.page.keyboard.press("Escape")
    expect(enlarged).to_be_hidden()


def test_markdown_is_drawn_and_neither_runs_nor_loads_anything(chat, server):
    text = (
        "# Title\n\n| a | b |\n|---|--:|\n| 1 | **2** |\n\n```html\n<b>\n```\n\n3. three\n\n"
        f"{MARKUP}\n\n![cat]({server.url}/cat.png) [run](javascript:alert(1)) [on](/v1/models)"
    )
    chat.answer_once_with(*(saying(content=line) for line in text.splitlines(True)), "[DONE]")
    asked = []
    chat.page.on("request", lambda request: asked.append(request.url))
    chat.page.set_viewport_size({"width": 360, "height": 640})
    chat.ask("Show me " + "wide" * 100)
    expect(chat.answer.locator("h1, td.right strong, pre code")).to_have_text(["Title", "2", "<b>"])
    expect(chat.answer.locator("ol")).to_have_attribute("start", "3")
    expect(chat.answer).to_contain_text(MARKUP)
    expect(chat.answer.locator("a")).to_have_text(["[cat]"])
    expect(chat.answer.locator("img, b")).to_have_count(0)
    assert not any("cat" in url for url in asked)
    assert chat.page.locator("main").evaluate("main => main.scrollWidth") == 360
    assert chat.copied() == text


def test_a_text_is_spoken_and_played(chat, ming):
    chat.page.get_by_label("Model").select_option(str(ming.folder))
    expect(chat.page.get_by_role("button", name="Attach")).to_be_hidden()
    chat.ask("...")
    expect(chat.error).to_contain_text("no letter or digit")
    chat.ask("Two pieces,\n\nso a stream.")
    player = chat.answer.locator("audio")
    expect(player).to_have_js_property("ended", True)
    assert 0.4 <= player.evaluate("player => player.currentTime") < 60


def test_what_was_left_out_is_shown_under_the_answer(chat, whisper):
    warnings = chat.turns.last.get_by_label("Warnings").get_by_role("listitem")
    frames = {"save_all": True, "append_images": [tiny.picture(40, 40, 1)]}
    chat.drop("moving.png", "image/png", encoded(tiny.picture(40, 40), "PNG", **frames))
    chat.ask("Read it.")
    expect(warnings).to_contain_text("first frame")

    chat.page.get_by_label("Model").select_option(str(whisper.folder))
    chat.drop("<b>cut.wav", "audio/wav", make_wav(babble(2), 16_000)[:-2000])
    chat.press("Send")
    expect(warnings.first).to_contain_text("<b>cut.wav: ")


def test_markup_stays_text(chat):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
    chat.steering = {"response_format": schema}
    chat.drop(MARKUP, "image/png", PNG)
    chat.ask(MARKUP)
    expect(chat.answer).to_have_text(json.dumps(MARKUP))
    expect(chat.turns.locator(".question, figcaption")).to_have_text([MARKUP, MARKUP])
    expect(chat.turns.locator("b, img[onerror]")).to_have_count(0)


def test_thinking_is_shown_apart(chat):
    chat.answer_once_with(saying(reasoning=MARKUP), saying(content="Four."), "[DONE]")
    chat.ask("Two and two?")
    expect(chat.answer).to_have_text("Four.")
    expect(chat.page.get_by_text(MARKUP)).to_be_hidden()
    chat.page.get_by_text("Thinking").click()
    expect(chat.page.get_by_text(MARKUP)).to_be_visible()


def test_a_refused_turn_is_given_back_and_forgotten(chat, server):
    chat.drop("cut.png", "image/png", PNG[:20])
    chat.ask("What is this?")
    expect(chat.error).to_have_text(server.call(CHAT, chat.sent[0]).json["error"]["message"])
    expect(chat.question).to_have_value("What is this?")
    expect(chat.turns).to_have_count(0)

    chat.press("Remove cut.png")
    chat.press("Send")
    expect(chat.timings).to_contain_text("8 generated")
    assert chat.sent[1]["messages"] == [{"role": "user", "content": "What is this?"}]
    expect(chat.error).to_be_hidden()


@pytest.mark.parametrize(
    ("ending", "shown"),
    [([{"error": {"message": MARKUP}}, "[DONE]"], MARKUP), ([], "connection")],
    ids=["error", "cut"],
)
def test_a_stream_that_fails_midway_keeps_its_words_and_gives_the_question_back(
    chat, ending, shown
):
    chat.answer_once_with(saying(content="Well"), *ending)
    chat.ask("Why?")
    expect(chat.error).to_contain_text(shown)
    expect(chat.question).to_have_value("Why?")
    expect(chat.answer).to_have_text("Well")
    chat.press("Send")
    expect(chat.timings).to_contain_text("8 generated")
    assert chat.sent[0]["messages"] == [{"role": "user", "content": "Why?"}]


def test_a_key_is_asked_for_until_it_is_right(visit, tmp_path, llama):
    with serving(tmp_path, llama.folder, "--device=cpu", "--api-key=sésame") as server:
        chat = visit(server)
        chat.press("Cancel")
        expect(chat.error).to_contain_text("API key")
        chat.press("Enter key")
        for key, reason in ("barley", "needs an API key"), ("sésame", "was refused"):
            expect(chat.page.get_by_role("dialog")).to_contain_text(reason)
            chat.page.locator("#key").fill(key)
            chat.page.keyboard.press("Enter")
        expect(chat.error).to_be_hidden()
        chat.ask("Hello")
        expect(chat.timings).to_contain_text("8 generated")


def test_the_policy_admits_only_the_pages_own_code(server):
    header = server.call("/").headers["Content-Security-Policy"]
    policy = dict(rule.split(" ", 1) for rule in header.split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["connect-src"] == "'self'"
    for rule in "script-src", "style-src":
        assert re.fullmatch(r"'sha256-\S{44}'", policy[rule])


def test_a_deep_list_loses_nothing(server):
    text = "".join(f"{'  ' * depth}- item\n" for depth in range(12)) + "\nThe end."
    tree = server.call("/page/markdown", {"text": text}).json
    assert (str(tree).count("['item'"), tree[-1]) == (12, ["p", {}, ["The end."]])


@pytest.mark.parametrize(
    "text", ["*" * 9000 + "a" + "*" * 9000, "- " * 300 + "a\n\nb"], ids=["emphasis", "lists"]
)
def test_markdown_that_nests_without_end_stays_as_it_is(server, text):
    assert server.call("/page/markdown", {"text": text}).json == [text]
