"""Take the screenshots of the web page in `docs/images/`, from the page's own examples and the starter.

It needs the extra `dev` and `chromium` on PATH. It also prints each example's labels, for checking a new starter.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from playwright.sync_api import Locator, Page, sync_playwright

IMAGE_DIRECTORY = Path(__file__).parent / "images"
VIEWPORT = {"width": 1180, "height": 900}
TIMEOUT_MS = 600_000  # the first run downloads the encoders
# The browser can reach only this machine.
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def start_app(model: str) -> Iterator[str]:
    """Run `mmseq2set app`, and yield its URL."""
    command = [sys.executable, "-m", "mmseq2set", "app", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if match := re.search(r"http://[\d.:]+", line):
                    yield match[0]
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("`mmseq2set app` exited before it listened.")
        finally:
            process.terminate()


def run_example(page: Page, button: Locator, result_selector: str) -> None:
    """Click an example's button, wait for `result_selector`, and print the labels."""
    with page.expect_response("**/page/predict*"):
        button.click()
    page.locator(result_selector).first.wait_for()
    print(f"# {button.inner_text()}")
    for element in page.locator(".headline, .utterance, .result-row").all():
        print(" ".join(element.inner_text().split()))


def take_screenshots(page: Page, output_directory: Path) -> None:
    """Write `page.png`, `summary.png` and `timeline.png`."""
    page.locator("#examples button").first.wait_for()
    *text_buttons, table_button, call_button = page.locator("#examples button").all()
    for button in reversed(text_buttons):
        run_example(page, button, ".headline")
    page.locator("body").screenshot(path=output_directory / "page.png")

    run_example(page, table_button, "iframe")
    page.frame_locator("iframe").locator("h1").wait_for()
    page.screenshot(path=output_directory / "summary.png")

    page.set_viewport_size(VIEWPORT | {"height": 1000})
    run_example(page, call_button, ".utterance")
    page.locator(".utterance").nth(1).click()
    page.get_by_role("button", name="Pause").click()
    page.mouse.move(0, 0)
    page.locator(".timeline").screenshot(path=output_directory / "timeline.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--output-directory", type=Path, default=IMAGE_DIRECTORY)
    arguments = parser.parse_args()
    with (
        start_app(arguments.model) as url,
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)) as browser,
    ):
        page = browser.new_page(viewport=VIEWPORT)
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(url)
        take_screenshots(page, arguments.output_directory)


if __name__ == "__main__":
    main()
