"""Waveform transformations that simulate other speakers, rooms, microphones and codecs."""

import io

import av
import numpy as np
from scipy import ndimage, signal

SAMPLING_RATE = 16_000


def add_noise(waveform: np.ndarray, snr_decibels: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise with a random spectral slope, from white to brown, at the signal-to-noise ratio `snr_decibels`."""
    spectrum = np.fft.rfft(rng.standard_normal(len(waveform)))
    frequencies = np.fft.rfftfreq(len(waveform), 1 / SAMPLING_RATE).clip(100)
    noise = np.fft.irfft(spectrum / frequencies ** rng.uniform(0, 1), len(waveform))
    return waveform + noise * waveform.std() / noise.std() * 10 ** (-snr_decibels / 20)


def apply_telephone_channel(waveform: np.ndarray) -> np.ndarray:
    """Band-pass to 300-3,400 Hz, then encode and decode with G.711 mu-law."""
    band_pass = signal.butter(4, (300, 3400), "bandpass", fs=SAMPLING_RATE, output="sos")
    return _apply_codec(signal.sosfilt(band_pass, waveform), "wav", "pcm_mulaw", 8000, 64_000)


def apply_opus_codec(waveform: np.ndarray, bit_rate: int) -> np.ndarray:
    """Encode and decode with Opus, the codec of voice messages and internet calls."""
    return _apply_codec(waveform, "ogg", "libopus", SAMPLING_RATE, bit_rate)


def remove_reverberation(waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Remove background noise and late reverberation by spectral subtraction, to simulate a close microphone."""
    spectrum = signal.stft(waveform, nperseg=512, noverlap=384)[2]  # a frame every 8 ms
    power = ndimage.uniform_filter(np.abs(spectrum) ** 2, 3).clip(1e-20)
    reverberation_power = signal.lfilter([0] * 5 + [rng.uniform(0.03, 0.08)], [1, -0.85], power)
    noise_power = 3 * np.quantile(power, 0.15, axis=1, keepdims=True)
    gain = ndimage.uniform_filter((1 - (reverberation_power + noise_power) / power).clip(0.02), 3)
    return signal.istft(spectrum * gain, nperseg=512, noverlap=384)[1]


def augment_waveform(waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomize the speed, room, surrounding silence, microphone, noise, codec and level of an utterance."""
    waveform = signal.resample_poly(waveform, 40, rng.integers(37, 44))
    if rng.random() < 0.5:
        waveform = _apply_noise_gate(waveform, rng)
    if rng.random() < 0.2:
        waveform = _add_reverberation(waveform, rng)
    if rng.random() < 0.5:
        waveform = np.pad(waveform, rng.integers(0, SAMPLING_RATE * 3 // 4, 2))
    else:
        waveform = _trim_silence(waveform)
    waveform = _apply_random_equalizer(waveform, rng)
    snr_decibels = rng.uniform(8, 30) if rng.random() < 0.35 else rng.uniform(35, 70)
    waveform = add_noise(waveform, snr_decibels, rng)
    channel_selector = rng.random()
    if channel_selector < 0.25:
        waveform = apply_telephone_channel(waveform)
    elif channel_selector < 0.45:
        waveform = apply_opus_codec(waveform, int(rng.integers(6000, 16_000)))
    # CREMA-D's angry clips are its loudest, but elsewhere the level reflects only the microphone's gain.
    return _normalize_peak(waveform, 10 ** (rng.uniform(-34, -1) / 20))


def decode_audio(content: bytes) -> np.ndarray:
    """Return the mono waveform, at `SAMPLING_RATE`, of an audio file in memory."""
    resampler = av.AudioResampler("flt", "mono", SAMPLING_RATE)
    frames = []
    with av.open(io.BytesIO(content), "r") as container:
        for frame in container.decode(audio=0):
            frames += resampler.resample(frame)
    frames += resampler.resample(None)
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def _apply_noise_gate(waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Attenuate the pauses between words, as a studio or a noise suppressor does."""
    envelope = np.sqrt(signal.fftconvolve(waveform**2, np.hanning(800) / 400, "same").clip(1e-12))
    threshold = rng.uniform(1.5, 3) * np.quantile(envelope, 0.1)
    return waveform * (envelope / threshold).clip(0, 1) ** 3


def _add_reverberation(waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    seconds = np.arange(SAMPLING_RATE // 2) / SAMPLING_RATE
    impulse_response = rng.standard_normal(len(seconds)) * 1e-3 ** (seconds / rng.uniform(0.15, 0.6))
    reverberation = signal.fftconvolve(waveform, impulse_response / np.linalg.norm(impulse_response))
    return waveform + reverberation[: len(waveform)] * rng.uniform(0.2, 0.8)


def _trim_silence(waveform: np.ndarray) -> np.ndarray:
    speech_indices = np.flatnonzero(np.abs(waveform) > 0.1 * np.abs(waveform).max())
    if not len(speech_indices):
        return waveform
    return waveform[max(0, speech_indices[0] - SAMPLING_RATE // 8) : speech_indices[-1] + SAMPLING_RATE // 4]


def _apply_random_equalizer(waveform: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply gains that follow a random walk over the eight octaves from 62.5 Hz."""
    frequencies = np.fft.rfftfreq(len(waveform), 1 / SAMPLING_RATE)
    gain_decibels = np.interp(frequencies, 62.5 * 2 ** np.arange(8), rng.normal(0.5, 3, 8).cumsum())
    return np.fft.irfft(np.fft.rfft(waveform) * 10 ** (gain_decibels / 20), len(waveform))


def _normalize_peak(waveform: np.ndarray, peak: float) -> np.ndarray:
    return waveform * peak / max(np.abs(waveform).max(), 1e-9)


def _apply_codec(
    waveform: np.ndarray, container_format: str, codec: str, sampling_rate: int, bit_rate: int
) -> np.ndarray:
    """Encode at a peak amplitude of 0.5, decode, and restore the original level."""
    frame = av.AudioFrame.from_ndarray(_normalize_peak(waveform, 0.5).astype(np.float32)[None], "flt", "mono")
    frame.sample_rate = SAMPLING_RATE
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as container:
        stream = container.add_stream(codec, sampling_rate, layout="mono", bit_rate=bit_rate)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return decode_audio(buffer.getvalue()) * 2 * np.abs(waveform).max()
