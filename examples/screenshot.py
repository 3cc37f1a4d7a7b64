"""Makes the README's picture of the page. It needs Playwright and Chromium.

python examples/screenshot.py docs/page.webp
"""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
from playwright.sync_api import expect, sync_playwright

EXAMPLES = Path(__file__).parent


def photograph(url):
    expect.set_options(timeout=600_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 880, "height": 1240})
        page.goto(url)
        for file, question, button in [
            ("receipt.jpg", "What is the total?", "Send"),
            ("report.pdf", "", "Read pages"),
        ]:
            page.locator("#picker").set_input_files(EXAMPLES / file)
            page.get_by_label("Question").fill(question)
            page.get_by_role("button", name=button).click()
            expect(page.locator("#send")).to_be_visible()
        return PIL.Image.open(io.BytesIO(page.screenshot()))


if __name__ == "__main__":
    command = [sys.executable, "-m", "inlaid", "serve", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            photograph(re.search(r"http://\S+", server.stderr.readline())[0]).save(sys.argv[1])
        finally:
            server.kill()
