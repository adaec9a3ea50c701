"""Puts the models and the speech into a GPU kit's folder, for scripts/gpu-kit."""

import argparse
import shutil
import subprocess
import wave
from collections import Counter
from pathlib import Path

import kit_weights
import numpy
import peers
from clips import Clip, read_manifest, spread, write_manifest
from huggingface_hub import snapshot_download

MODEL = "openai/whisper-base"
# By folder: a model of the default pair, and the coarseness at which it has about four bits a weight.
PAIR = {"parakeet": ("nvidia/parakeet-tdt-0.6b-v3", 0.35), "whisper": ("openai/whisper-small", 0.25)}
DESCRIPTIONS = ["config", "generation_config", "preprocessor_config", "tokenizer", "tokenizer_config"]
CLIPS_PER_MANIFEST = 20
WINDOW_S = 30
RECORDINGS_S = (40, 600)


def pack_model(model: str, folder: Path, coarseness: float = 0) -> None:
    names = [f"{name}.json" for name in DESCRIPTIONS]
    snapshot = Path(snapshot_download(model, allow_patterns=[*names, kit_weights.WEIGHTS]))
    folder.mkdir(parents=True)
    for name in names:
        if (snapshot / name).exists():
            shutil.copyfile(snapshot / name, folder / name)
    kit_weights.pack(snapshot / kit_weights.WEIGHTS, folder, coarseness)


def pack_speech(manifests: list[Path], speech: Path) -> None:
    speech.mkdir()
    # As WAV, which Python reads without ffmpeg. Longer clips would need a chunking method in the peers.
    packed: list[Clip] = []
    for manifest in manifests:
        for clip in spread(read_manifest(manifest), CLIPS_PER_MANIFEST):
            samples = peers.samples(clip.path)
            if len(samples) <= WINDOW_S * peers.RATE:
                packed.append(Clip(Path(f"{len(packed)}.wav"), clip.language, clip.text))
                with wave.open(str(speech / packed[-1].path), "wb") as out:
                    out.setparams((1, 2, peers.RATE, 0, "NONE", ""))
                    out.writeframes((samples * 32768).round().clip(-32768, 32767).astype(numpy.int16).tobytes())
    if not packed:
        raise SystemExit(f"the manifests have no clip of at most {WINDOW_S} s")
    write_manifest(speech / "manifest.tsv", packed)

    language, _ = Counter(clip.language for clip in packed).most_common(1)[0]
    audio = numpy.concatenate([peers.samples(speech / clip.path) for clip in packed if clip.language == language])
    for seconds in RECORDINGS_S:
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-f",
            "f32le",
            "-ar",
            str(peers.RATE),
            "-i",
            "-",
            "-ar",
            "44100",
            "-b:a",
            "64k",
        ]
        looped = numpy.resize(audio, seconds * peers.RATE).tobytes()
        subprocess.run([*command, speech / f"{seconds}.mp3"], input=looped, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("manifests", type=Path, nargs="*")
    parser.add_argument("--pair", action="store_true", help="only the default models")
    options = parser.parse_args()
    if options.pair:
        for name, (model, coarseness) in PAIR.items():
            pack_model(model, options.kit / "pair" / name, coarseness)
    else:
        pack_speech(options.manifests, options.kit / "speech")
        pack_model(MODEL, options.kit / "model")


if __name__ == "__main__":
    main()
