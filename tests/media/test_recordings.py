import math
import socket
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from recordings import create_gray_frames, create_tone, write_audio_tracks, write_audio_with_gap, write_clip, write_wav

from mmseq2set.media import recordings
from mmseq2set.media.container import open_container
from mmseq2set.media.files import MediaFragment, parse_fragment, split_fragment
from mmseq2set.media.recordings import (
    Waveform,
    compute_recording_key,
    describe_audio_tracks,
    format_time_ranges,
    get_channel_count,
    get_duration,
    has_audio_track,
    has_video_track,
    read_audio,
    read_frames,
    read_waveform,
)


def read_frame_indices(value, frame_rate=1):
    return [round(np.mean(frame) / 5) for frame in read_frames(value, frame_rate)]


def get_peak_frequency(samples):
    return np.abs(np.fft.rfft(samples, 16_000)).argmax()


@pytest.mark.parametrize(("rate", "channel_count"), [(8000, 1), (16_000, 2), (44_100, 2), (48_000, 6), (96_000, 10)])
def test_samples_are_independent_of_rate_and_layout(tmp_path, rate, channel_count):
    channels = np.tile(create_tone(1, sampling_rate=rate)[:, None], channel_count)
    samples = read_audio(write_wav(tmp_path / "a.wav", channels, rate))
    assert len(samples) == 16_000
    np.testing.assert_allclose(samples[100:-100], create_tone(1)[100:-100], atol=1e-3)


@pytest.mark.parametrize("gains", [[1, -1], [1, -0.7], [1, -1, -1, 1], [0, 1, -1]])
@pytest.mark.parametrize("sample_count", [3000, 16_003])
def test_downmix_inverts_antiphase_channels(tmp_path, gains, sample_count):
    signal = np.random.default_rng(0).normal(0, 0.1, sample_count)
    samples = read_audio(write_wav(tmp_path / "a.wav", np.outer(signal, gains)))
    np.testing.assert_allclose(samples, signal * np.abs(gains).mean(), atol=1e-4)


def test_downmix_averages_stereo_channels(tmp_path):
    left, noise = np.random.default_rng(0).normal(0, 0.1, (2, 16_002))
    for right in (noise, 0 * noise, left + noise, noise - left / 2):
        samples = read_audio(write_wav(tmp_path / "a.wav", np.c_[left, right]))
        np.testing.assert_allclose(samples, (left + right) / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("m4a", "aac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("webm", "libopus"),
        ("aac", "aac"),
        ("caf", "pcm_s16le"),
    ],
)
def test_time_range_matches_slice_of_file(tmp_path, suffix, codec):
    frequencies = [300, 500, 700, 900]
    signal = np.concatenate([create_tone(1, frequency) for frequency in frequencies])
    path = write_clip(tmp_path / f"a.{suffix}", samples=signal, codecs=(None, codec))
    all_samples = read_audio(path)
    assert len(all_samples) == pytest.approx(64_000, abs=2000)
    for second, frequency in enumerate(frequencies):
        samples = read_audio(f"{path}#t={second},{second + 1}")
        assert len(samples) == pytest.approx(16_000, abs=320 if suffix == "webm" else 16)  # one Opus packet
        assert get_peak_frequency(samples) == frequency
        if suffix in ("wav", "flac", "m4a"):
            np.testing.assert_allclose(samples, all_samples[second * 16_000 :][:16_000], atol=0.01)
    assert len(read_audio(f"{path}#t=3.5,99")) == len(read_audio(f"{path}#t=3.5")) == pytest.approx(8000, abs=2000)


@pytest.mark.parametrize(("suffix", "codec"), [("webm", "libopus"), ("mkv", "flac"), ("ts", "mp2")])
@pytest.mark.parametrize(("start", "end"), [(0, 9), (1, 7), (1, 4), (4, 7), (4, 5), (7, 8)])
def test_timestamp_gap_becomes_silence(tmp_path, suffix, codec, start, end):
    signal = np.concatenate([create_tone(1, 200 + 100 * second) for second in range(9)])
    path = write_audio_with_gap(tmp_path / f"a.{suffix}", signal, (3, 6), codec)
    samples = read_audio(path if end == 9 else f"{path}#t={start},{end}")
    assert len(samples) / 16_000 == pytest.approx(end - start, abs=0.1)
    for second in range(start, end):
        window = samples[(second - start) * 16_000 :][5000:13_000]
        assert get_peak_frequency(window) == pytest.approx(0 if 3 <= second < 6 else 200 + 100 * second, abs=2)


def test_audio_tracks_are_mixed_and_selectable_as_channels(tmp_path):
    first_track = create_tone(3, 300)
    second_track = create_tone(1.3, 700)
    path = write_audio_tracks(tmp_path / "a.mkv", [first_track, second_track])
    expected = (first_track + np.pad(second_track, (0, len(first_track) - len(second_track)))) / 2
    np.testing.assert_allclose(read_audio(path), expected, atol=1e-4)
    np.testing.assert_allclose(read_audio(f"{path}#t=0&channel=2"), second_track, atol=1e-4)
    assert get_peak_frequency(read_audio(f"{path}#t=2,3")) == 300
    assert get_channel_count(path) == 2
    assert "tracks were mixed" in describe_audio_tracks(path)[0]
    with pytest.raises(ValueError, match="no channel 3"):
        read_audio(f"{path}#t=0&channel=3")


def test_dubbed_track_is_reported_and_not_mixed(tmp_path):
    tracks = [create_tone(1, 300), create_tone(1, 700)]
    path = write_audio_tracks(tmp_path / "a.mkv", tracks, languages=["eng", "ger"])
    np.testing.assert_allclose(read_audio(path), tracks[0], atol=1e-4)
    assert [note[:13] for note in describe_audio_tracks(path)] == ["Audio track 2"]
    assert describe_audio_tracks(f"{path}#t=0&channel=2") == []


def test_waveform_is_accepted_like_its_file(tmp_path):
    path = write_wav(tmp_path / "a.wav", create_tone(3, sampling_rate=22_050), 22_050)
    waveform = Waveform(read_audio(path, 22_050), 22_050)
    np.testing.assert_allclose(read_audio(waveform), read_audio(path), atol=1e-5)
    assert has_audio_track(waveform)
    assert get_duration(waveform) == get_duration(path) == 3
    assert compute_recording_key(waveform) != compute_recording_key(Waveform(waveform.samples, 16_000))
    cropped = read_waveform(f"{path}#t=1").crop(0.5, 1.5)
    assert compute_recording_key(cropped) == compute_recording_key(f"{path}#t=1.5,2.5")
    assert format_time_ranges(cropped, 2, 0.5) == ["1.5-2 s", "2-2.5 s"]


def test_waveform_from_array_scales_and_downmixes():
    signal = create_tone(1)
    for array in (signal.tolist(), np.stack([signal] * 2), np.stack([signal] * 2, 1), np.int16(signal * 32_768)):
        np.testing.assert_allclose(Waveform.from_array(array, 16_000).samples, signal, atol=1e-4)
    for array, rate, message in [(signal, 16, "sampling_rate"), (["a"], 8000, "dtype"), ([np.nan], 8000, "NaN")]:
        with pytest.raises(ValueError, match=message):
            Waveform.from_array(array, rate)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "flv", "ts"])
def test_frames_are_sampled_at_step_centers(tmp_path, suffix):
    path = write_clip(tmp_path / f"a.{suffix}", create_gray_frames(40))
    assert read_frame_indices(path) == [5, 15, 25, 35]
    assert read_frame_indices(f"{path}#t=1.72,3.6", 2) == [19, 24, 29, 34]
    assert read_frame_indices(f"{path}#t=2,2.15") == [21]
    assert not has_audio_track(path)
    assert len(read_audio(path)) == 0


@pytest.mark.parametrize(
    ("suffix", "options"), [("mp4", {}), ("mkv", {}), ("mkv", {"live": "1"}), ("flv", {}), ("avi", {}), ("ts", {})]
)
def test_open_container_is_reusable_for_time_ranges(tmp_path, suffix, options):
    path = write_clip(tmp_path / f"a.{suffix}", create_gray_frames(40), create_tone(4), **options)
    with open_container(path) as recording:
        assert len(read_audio(recording)) == len(read_audio(path))
        for start, end in [(0.0, 1.0), (3.0, 9.0), (1.72, 3.6), (0.2, 2.0)]:
            expected = read_frame_indices(f"{path}#t={start},{end}", 2)
            assert read_frame_indices(recording.select_time_range(start, end), 2) == expected


def test_short_slow_and_audio_only_clips(tmp_path):
    assert read_frame_indices(write_clip(tmp_path / "short.mp4", create_gray_frames(3))) == [2]
    slow_path = write_clip(tmp_path / "slow.mp4", create_gray_frames(2), fps=Fraction(1, 2))
    assert read_frame_indices(slow_path) == [0, 0, 1, 1]
    audio_path = write_wav(tmp_path / "a.wav", create_tone(1))
    assert has_audio_track(audio_path)
    assert not has_video_track(audio_path)
    assert read_frame_indices(audio_path) == []


def test_video_rotation_is_applied(tmp_path):
    frame = np.zeros((32, 48, 3), np.uint8)
    frame[:, :16] = 255  # a clockwise quarter turn moves the left edge to the top
    (pixels,) = map(np.asarray, read_frames(write_clip(tmp_path / "a.mov", [frame] * 5, rotation=-90)))
    assert pixels.shape == (48, 32, 3)
    assert pixels[:12].min() > 200
    assert pixels[20:].max() < 50


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {}), ("mkv", {"live": "1"})])
def test_overlong_file_is_rejected_unless_time_range_is_given(tmp_path, monkeypatch, suffix, options):
    path = write_clip(tmp_path / f"a.{suffix}", create_gray_frames(180), fps=Fraction(1, 60), **options)
    with pytest.raises(ValueError, match="limit of 60 minutes"):
        next(read_frames(path))
    assert read_frame_indices(f"{path}#t=659,661") == [10, 11]
    monkeypatch.setattr(recordings, "LARGE_FILE_BYTES", 0)
    with pytest.raises(ValueError, match="limit of 60 minutes"):
        compute_recording_key(path)


def test_fragment_round_trips_through_string(tmp_path):
    path = Path(write_wav(tmp_path / "a#t=1.wav", create_tone(1)))
    assert split_fragment(path) == (str(path), "")
    assert split_fragment(f"{path}#t=,2") == (str(path), "#t=,2")
    assert split_fragment("missing.wav#t=1,2") == ("missing.wav", "#t=1,2")
    for parameters in [(), (1.5,), (0, 2.25), (0, math.inf, 2), (1, 2, 1)]:
        fragment = MediaFragment(path, *parameters)
        assert parse_fragment(str(fragment)) == fragment


@pytest.mark.parametrize("time_range", ["2,1", "-1,2", "a,b", "nan", "1,2,3", "5,6", "0,1&channel=0"])
def test_invalid_time_range_is_rejected(tmp_path, time_range):
    with pytest.raises(ValueError, match="time range"):
        read_audio(f"{write_wav(tmp_path / 'a.wav', create_tone(1))}#t={time_range}")


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("mkv", {})])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5])
def test_truncated_file_is_rejected(tmp_path, suffix, options, fraction):
    path = Path(write_clip(tmp_path / f"cut.{suffix}", create_gray_frames(60), create_tone(6), **options))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    for read_file in (read_audio, read_frame_indices):
        with pytest.raises(ValueError, match=rf"cut\.{suffix} is "):
            read_file(path)


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {"movflags": "faststart"}), ("mkv", {})])
def test_truncated_header_is_not_read_as_absent_track(tmp_path, suffix, options):
    path = Path(write_clip(tmp_path / f"cut.{suffix}", create_gray_frames(60), create_tone(6), **options))
    content = path.read_bytes()
    for size in range(20, 3000, 37):
        path.write_bytes(content[:size])
        for read_file in (read_audio, read_frame_indices):
            with pytest.raises(ValueError, match=rf"cut\.{suffix} "):
                read_file(path)


def test_truncated_wav_is_rejected_and_streamed_wav_is_read(tmp_path):
    path = Path(write_wav(tmp_path / "a.wav", create_tone(2)))
    content = path.read_bytes()
    path.write_bytes(content[:30_000])
    with pytest.raises(ValueError, match="cut short"):
        read_audio(path)
    path.write_bytes(b"RIFF\xff\xff\xff\xff" + content[8:40] + b"\xff" * 4 + content[44:])
    assert len(read_audio(path)) == 32_000


def test_padded_mp3_is_read(tmp_path):
    path = Path(write_clip(tmp_path / "a.mp3", samples=create_tone(2), codecs=(None, "libmp3lame")))
    path.write_bytes(path.read_bytes() + bytes(5000))
    assert len(read_audio(path)) == pytest.approx(32_000, abs=1200)


def test_non_utf8_tags_are_ignored(tmp_path):
    path = Path(write_clip(tmp_path / "a.wav", samples=create_tone(1), codecs=(None, "pcm_s16le")))
    expected = read_audio(path)
    content = path.read_bytes()
    assert b"Lavf" in content  # the encoder tag
    path.write_bytes(content.replace(b"Lavf", "Café".encode("latin-1")))
    np.testing.assert_array_equal(read_audio(path), expected)


def test_playlists_and_urls_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip("real.ts", samples=create_tone(1))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/real.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for content in (playlist.format(url), playlist.format("real.ts"), "ffconcat version 1.0\nfile real.ts\n"):
            for name in ("list.m3u8", "list.mp4"):
                Path(name).write_text(content)
                with pytest.raises(ValueError, match="not audio or video"):
                    read_audio(name)
        for name in (url, "concat:real.ts|real.ts"):
            with pytest.raises(ValueError, match="no file"):
                read_audio(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_recording_key_depends_on_content_and_time_range_only(tmp_path):
    path = write_wav(tmp_path / "a.wav", create_tone(1))
    key = compute_recording_key(path)
    assert key == compute_recording_key(write_wav(tmp_path / "é b#t=1.wav", create_tone(1)))
    assert key != compute_recording_key(f"{path}#t=0,0.5")
    assert key != compute_recording_key(write_wav(path, create_tone(1.5)))
