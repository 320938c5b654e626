"""Generated audio files: augmented copies of the actors' clips, and monotone synthetic speech.

A file's name seeds its random parameters, so a second build reproduces it and finds its features in the cache.
"""

import subprocess
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import wavfile
from tqdm.auto import tqdm

from mmseq2set.media.recordings import read_audio
from mmseq2set.utils.files import write_atomically

from .augmentation import SAMPLING_RATE, augment_waveform, decode_audio, remove_reverberation

SYNTHETIC_CLIP_COUNT = 600
ESPEAK_LANGUAGES = {"English": "en-us", "German": "de", "Spanish": "es", "French": "fr-fr", "Russian": "ru"}
ESPEAK_VARIANTS = ["m1", "m2", "m3", "m4", "m7", "f1", "f2", "f3", "f4", "f5", "klatt", "klatt2", "Annie", "Andy"]


def augment_clips(
    clips: pd.DataFrame, variant_index: int, output_directory: Path, *, dereverberate: bool = False
) -> pd.DataFrame:
    """Return `clips` with augmented audio, which differs for each `variant_index`. Existing files are reused."""
    output_paths = []
    for source_path in tqdm(clips["audio"], "Augmenting", leave=False, disable=None):
        output_path = output_directory / f"{Path(source_path).stem}-{variant_index}.wav"
        output_paths.append(str(output_path))
        if output_path.exists():
            continue
        rng = create_rng(output_path.name)
        waveform = read_audio(source_path)
        if dereverberate:
            waveform = remove_reverberation(waveform, rng)
        write_waveform(augment_waveform(waveform, rng), output_path)
    return clips.assign(audio=output_paths)


def synthesize_clips(subtitles: pd.DataFrame, output_directory: Path) -> pd.DataFrame:
    """Return a sample of `subtitles` with monotone speech as `audio`. Existing files are reused.

    These clips teach the model that emotional words do not imply an emotional voice.
    """
    subtitles = subtitles[subtitles["language"].isin(ESPEAK_LANGUAGES) & subtitles["text"].str.len().between(15, 80)]
    subtitles = subtitles.sample(min(SYNTHETIC_CLIP_COUNT, len(subtitles)), random_state=0)
    variants = np.random.default_rng(0).choice(ESPEAK_VARIANTS, len(subtitles))
    output_paths = [output_directory / f"spoken-{index}.wav" for index in range(len(subtitles))]
    for row, variant, output_path in zip(subtitles.itertuples(), variants, output_paths, strict=True):
        if not output_path.exists():
            voice = f"{ESPEAK_LANGUAGES[row.language]}+{variant}"
            write_waveform(synthesize_speech(row.text, voice, create_rng(output_path.name)), output_path)
    return subtitles.assign(audio=[str(path) for path in output_paths])


def synthesize_speech(text: str, voice: str, rng: np.random.Generator) -> np.ndarray:
    """Return `text` in the eSpeak NG `voice`, at a random pitch and speed. Half of the results are augmented."""
    pitch = rng.integers(30, 70)
    words_per_minute = rng.integers(140, 190)
    command = ["espeak-ng", "-v", voice, "-p", str(pitch), "-s", str(words_per_minute), "--stdout"]
    waveform = decode_audio(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    return augment_waveform(waveform, rng) if rng.random() < 0.5 else waveform


def write_waveform(waveform: np.ndarray, path: Path) -> None:
    """Write 16-bit WAV atomically, so that an interrupted build leaves no truncated file to be reused."""
    with write_atomically(path, overwrite=True) as temporary_path:
        wavfile.write(temporary_path, SAMPLING_RATE, (waveform.clip(-1, 1) * 32767).round().astype(np.int16))


def create_rng(file_name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(file_name.encode()))
