"""Reads the text in a screenshot with Tesseract.

Tesseract is made for large dark print on a light page, so the picture is first enlarged, and
inverted if it is mostly dark.

`store` also runs this module as a program, on behalf of tools such as pytest, which may have no
Tesseract of their own.
"""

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
# Two of Tesseract's page segmentation modes: one uniform block of text, and sparse text.
BLOCK = "6"
SPARSE = "11"


def readings(png: bytes, deadline: Deadline, first: int = 0) -> Iterator[str]:
    """Yields the text as read in several ways, the most promising first, until the deadline.

    A way is a choice of normal or inverted colours, and of a page segmentation mode. `first` is the
    number of ways to skip.
    """
    grey = ImageOps.autocontrast(Image.open(io.BytesIO(png)).convert("L"))
    large = grey.resize((grey.width * SCALE, grey.height * SCALE), Image.Resampling.BICUBIC)
    pages = [large, ImageOps.invert(large)]
    if ImageStat.Stat(grey).median[0] < 128:
        pages.reverse()
    ways = [(pages[0], BLOCK), (pages[0], SPARSE), (pages[1], SPARSE)]
    for page, layout in ways[first:]:
        page.save(file := io.BytesIO(), "PPM")
        try:
            run = subprocess.run(
                ["tesseract", "-", "-", "--psm", layout, "--dpi", "300"],
                input=file.getvalue(),
                capture_output=True,
                # Tesseract's threads spin while they wait, which would starve the machines.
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
