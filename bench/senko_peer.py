#!/usr/bin/env python3
"""Diarizes recordings with senko on the CPU. Prints a line of JSON for each: its CPU seconds, and two forms of its turns."""

import json
import sys
import time
from pathlib import Path

import peers
from senko import Diarizer


def main() -> None:
    diarizer = Diarizer(device="cpu", quiet=True)
    for name in sys.argv[1:]:
        samples = peers.samples(Path(name))
        samples = samples / max(1, abs(samples).max())
        began = time.process_time()
        found = diarizer.diarize_samples(samples) or {}
        result = {"file": name, "cpu_s": time.process_time() - began}
        for form in ("raw", "merged"):
            result[form] = [(turn["start"], turn["end"], turn["speaker"]) for turn in found.get(f"{form}_segments", [])]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
