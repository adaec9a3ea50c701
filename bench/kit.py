#!/usr/bin/env python3
"""Checks and times whisperq on this machine's GPU and CPU, and prints a report. It runs from an unpacked kit."""

import argparse
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from kit_load import Load
from kit_parts import BINARY, DEVICE, FULL, KIT, QUICK, Parts


class OutOfTimeError(Exception):
    """A part has used up its share of the time limit."""


def prepare_environment() -> None:
    for name in [name for name in os.environ if name.startswith(("WHISPERQ_", "OTEL_", "RUST_LOG"))]:
        del os.environ[name]
    # CUDA's libraries may be the toolkit's, or those that pip installs with PyTorch.
    folders = [Path("/usr/local/cuda/lib64"), *(Path(entry) / "nvidia/cu13/lib" for entry in sys.path)]
    libraries = [os.environ.get("LD_LIBRARY_PATH", ""), *(str(folder) for folder in folders if folder.is_dir())]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    os.environ["PATH"] = f"{KIT}{os.pathsep}{os.environ['PATH']}"
    # Each live caller is a process with three pipes.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def run_parts(parts: dict[str, tuple[int, Callable[[], Iterator[str]]]], seconds: float) -> list[str]:
    """Each part has a weight. It may take what is left, less half the share of those after it.

    Returns the names of those that failed."""

    def expire(*_: object) -> None:
        raise OutOfTimeError("it ran out of time")

    signal.signal(signal.SIGALRM, expire)
    end, failed = time.monotonic() + seconds, []
    total = later = sum(weight for weight, _ in parts.values())
    for name, (weight, part) in parts.items():
        began, later = time.monotonic(), later - weight
        print(f"{name}:", flush=True)
        try:
            signal.setitimer(signal.ITIMER_REAL, max(1, end - began - seconds * later / total / 2))
            for line in part():
                print(f"  {line}", flush=True)
        except Exception as error:  # noqa: BLE001 (whatever it was, the other parts still run)
            failed.append(name)
            print("  FAILED:", (str(error) or repr(error)).strip().replace("\n", "\n    "), flush=True)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="every part at a small size; its speeds mean nothing")
    parser.add_argument("--minutes", type=float, help=f"the time limit for all parts; {FULL.minutes} unless quick")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the parts with one of these words")
    options = parser.parse_args()
    prepare_environment()
    began, kit = time.monotonic(), Parts(QUICK if options.quick else FULL)
    checks: dict[str, tuple[int, Callable[[], Iterator[str]]]] = {
        "text on the CPU": (2, kit.cpu_text),
        "text on the GPU": (4, kit.gpu_text),
        "speed of batched": (2, kit.batched),
        "speed of whispercpp": (2, kit.whispercpp),
        "speed of Transformers": (3, kit.transformers),
        "shape of turbo": (2, partial(kit.shape, "turbo", 512, {})),
        "shape of large-v3": (3, partial(kit.shape, "large-v3", 256, {})),
        "numbers of Parakeet": (1, kit.parakeet_check),
        "shape of Parakeet": (2, partial(kit.shape, "parakeet", 2048, {})),
    }
    if b"libcublas.so" in BINARY.read_bytes():
        plain = partial(kit.shape, "turbo", 512, {"GGML_CUDA_DISABLE_GRAPHS": "1"})
        checks["shape of turbo, without CUDA graphs"] = (2, plain)
    load = Load(kit)
    checks = (checks if DEVICE == "gpu" else {}) | {
        "long recordings": (2, load.long_recordings),
        "live streams": (3, load.live_streams),
        "default pair": (8, load.default_pair),
        "kernels of the CPU": (2, load.cpu_kernels),
        "cores of the CPU": (4, load.cpu_cores),
    }
    chosen = {name: part for name, part in checks.items() if any(word.lower() in name.lower() for word in options.only)}
    if not chosen:
        parser.error(f"the parts are: {'; '.join(checks)}")
    failed = run_parts({"machine": (1, kit.machine), **chosen}, 60 * (options.minutes or kit.size.minutes))
    print(f"{len(chosen) + 1 - len(failed)} parts passed and {len(failed)} failed, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
