"""Reads a screenshot with Tesseract, which is made for large dark print on a light page."""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps, ImageStat  # type: ignore[import-not-found]

from .connection import MachineError
from .waiting import Deadline

SCALE = 3
BLOCK, SCATTERED = "6", "11"
"""Tesseract's modes for the layout of a page."""


def readings(png: bytes, deadline: Deadline, first: int = 0) -> Iterator[str]:
    """The likeliest comes first. They end early at the deadline."""
    grey = ImageOps.autocontrast(Image.open(io.BytesIO(png)).convert("L"))
    large = grey.resize((grey.width * SCALE, grey.height * SCALE), Image.Resampling.BICUBIC)
    pages = [large, ImageOps.invert(large)]
    if ImageStat.Stat(grey).median[0] < 128:
        pages.reverse()
    ways = [(pages[0], BLOCK), (pages[0], SCATTERED), (pages[1], SCATTERED)]
    for page, layout in ways[first:]:
        page.save(file := io.BytesIO(), "PPM")
        try:
            run = subprocess.run(
                ["tesseract", "-", "-", "--psm", layout, "--dpi", "300"],
                input=file.getvalue(),
                capture_output=True,
                # Its threads wait for each other busily, which starves the guests.
                env={"OMP_THREAD_LIMIT": "1", "PATH": "/usr/bin"},
                timeout=deadline.left(),
            )
        except subprocess.TimeoutExpired:
            return
        if run.returncode != 0:
            raise MachineError(f"tesseract failed: {run.stderr.decode(errors='replace')}")
        yield run.stdout.decode(errors="replace")


if __name__ == "__main__":
    picture, number, timeout = sys.argv[1:]
    texts = readings(Path(picture).read_bytes(), Deadline(json.loads(timeout)), int(number))
    print(json.dumps(next(texts, None)))
