"""Slices the SDK's per-video sequences into segments, with one vector per word (section 3 of the paper) or frame."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from ..arrays import discard_placeholder
from ..schema import Modality
from ..writer import Row
from .csd import CsdFile, decode_strings, get_video_id
from .labels import LabelFile, MoseiSource, Segment

MIN_OVERLAP = 1e-5  # seconds, as in the SDK
PAUSE_TOKENS = ("sp", "NW")
MAX_WORKERS = 4  # the single writer is the bottleneck beyond this
MIN_VIDEOS_PER_WORKER = 16  # with fewer, starting a process costs more than it saves

_Task = tuple[list[str], np.ndarray]  # the ids and [segment_count, 2] intervals of one video's segments


def read_csd_source(files: dict[str, CsdFile], labels: LabelFile, *, aligned: bool, workers: int | None) -> MoseiSource:
    """Return the segments of `labels`, with inputs from the SDK's feature files.

    Args:
        files: The feature files by role.
        labels: The label file.
        aligned: Whether to average the audio and video frames of each word.
        workers: The number of processes, or None to choose it by the number of videos and cores.

    Raises:
        ValueError: If the word times are missing, or only the features were aligned by the SDK.
    """
    if aligned and "text" not in files and "words" not in files:
        raise ValueError(
            "Aligning to words needs their times. Add CMU_MOSEI_TimestampedWords.csd or "
            "CMU_MOSEI_TimestampedWordVectors.csd, or pass --unaligned."
        )
    for file in files.values():
        if file.is_keyed_by_segment and not labels.is_keyed_by_segment:
            raise ValueError(
                f"{file.name} was aligned by the SDK, but {labels.name} was not. Give the labels saved with it."
            )
    intervals = {
        Segment(row.id, video, row.emotions, sentiment=row.sentiment): (row.start, row.end)
        for video, rows in labels.videos.items()
        for row in rows
    }
    for segment in intervals:
        if not any(segment.id in file.keys or segment.video in file.keys for file in files.values()):
            segment.exclusion_reason = "no feature file has them"

    aligner = _Aligner(files, aligned)
    notes = []
    if "text" in files and ("words" not in files or not files["text"].keys.keys() <= files["words"].keys.keys()):
        aligner.pause_vector = _find_pause_vector(files["text"])
    if "text" in files and "words" not in files:
        if aligner.pause_vector is None:
            outcome = "No word vector is frequent enough to be the pause, so none was dropped."
        else:
            outcome = "The pause was dropped by its frequency."
        notes.append(f"{outcome} Add the words file for exact pauses and for transcripts.")

    modalities = [Modality(name, "features", files[name].width) for name in ("text", "audio", "video") if name in files]
    if "words" in files and "text" not in files:
        modalities.insert(0, Modality("text", "text"))

    def read_inputs(segments: list[Segment]) -> Iterator[Row]:
        videos = [list(group) for _, group in groupby(segments, lambda segment: segment.video)]
        tasks = (
            ([segment.id for segment in video], np.array([intervals[segment] for segment in video])) for video in videos
        )
        worker_count = workers or min(os.cpu_count() or 1, MAX_WORKERS, len(videos) // MIN_VIDEOS_PER_WORKER)
        return _align_in_pool(aligner, tasks, worker_count) if worker_count > 1 else _align_in_process(aligner, tasks)

    file_names = ", ".join([labels.name, *(file.name for file in files.values())])
    description = f"the SDK's sequences ({file_names}), {'word-aligned' if aligned else 'unaligned'}"
    return MoseiSource(description, list(intervals), modalities, read_inputs, "words" in files, notes)


def compute_interval_means(queries: np.ndarray, features: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    """Return the unweighted mean of the frames that overlap each query interval, or zeros if none does.

    A non-finite value makes its mean non-finite. The writer then sets it to zero, as in the published pickles.

    Args:
        queries: [query_count, 2] start and end times.
        features: [frame_count, size].
        intervals: [frame_count, 2], in any order.
    """
    frame_indices, counts = _find_overlaps(queries, intervals)
    offsets = np.cumsum(counts) - counts
    ones = np.ones(counts.max(initial=0), np.float32)
    sums = np.zeros((len(queries), features.shape[1]), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        frames = features.take(frame_indices, axis=0).astype(np.float32, copy=False)
        sums[counts == 1] = frames[offsets[counts == 1]]
        # One matrix product per query is faster than `reduceat`, which iterates column by column.
        for index, (offset, count) in enumerate(zip(offsets.tolist(), counts.tolist(), strict=True)):
            if count > 1:
                np.dot(ones[:count], frames[offset : offset + count], out=sums[index])
    return sums / np.maximum(counts, 1, dtype=np.float32)[:, None]


def _find_overlaps(queries: np.ndarray, intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the intervals that overlap each query, concatenated in time order, and their counts."""
    order = np.argsort(intervals[:, 0], kind="stable")
    starts = intervals[order, 0]
    ends = intervals[order, 1]
    first_candidates = np.searchsorted(np.fmax.accumulate(ends), queries[:, 0])
    counts = np.maximum(np.searchsorted(starts, queries[:, 1]) - first_candidates, 0)
    query_indices = np.repeat(np.arange(len(queries)), counts)
    candidates = np.arange(len(query_indices)) + np.repeat(first_candidates - np.cumsum(counts) + counts, counts)
    overlap_ends = np.minimum(ends[candidates], queries[query_indices, 1])
    overlap_starts = np.maximum(starts[candidates], queries[query_indices, 0])
    is_overlap = overlap_ends - overlap_starts > MIN_OVERLAP
    return order[candidates[is_overlap]], np.bincount(query_indices[is_overlap], minlength=len(queries))


def _group_overlaps(queries: np.ndarray, intervals: np.ndarray) -> list[np.ndarray]:
    indices, counts = _find_overlaps(queries, intervals)
    return np.split(indices, np.cumsum(counts)[:-1])


def _split_like(values: np.ndarray, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(part) for part in parts])[:-1])


def _find_pause_vector(file: CsdFile) -> np.ndarray | None:
    """Return the word vector of `sp`, which fills 18% of the frames. The most frequent word fills under 5%."""
    counts = Counter(vector.tobytes() for key in islice(file.keys, 100) for vector in file.read_entry(key)[0])
    file.close()
    (vector, count), *runners_up = counts.most_common(2) or [(b"", 0)]
    is_dominant = count > 0.1 * counts.total() and all(count > 2 * other_count for _, other_count in runners_up)
    return np.frombuffer(vector, file.dtype) if is_dominant else None


@dataclass
class _Aligner:
    files: dict[str, CsdFile]
    aligned: bool
    pause_vector: np.ndarray | None = None

    def align_video(self, segment_ids: list[str], intervals: np.ndarray) -> list[Row]:
        """Return the inputs of the segments of one video."""
        if not any(file.is_keyed_by_segment for file in self.files.values()):
            return self._align_segments(segment_ids[0], intervals)
        return [
            self._align_segments(segment_id, interval[None])[0]
            for segment_id, interval in zip(segment_ids, intervals, strict=True)
        ]

    def _align_segments(self, first_id: str, intervals: np.ndarray) -> list[Row]:
        entries = {
            role: file.read_entry(first_id if file.is_keyed_by_segment else get_video_id(first_id))
            for role, file in self.files.items()
        }
        words, word_intervals = self._get_words(entries)
        word_indices = _group_overlaps(intervals, word_intervals)
        rows: list[Row] = [{} for _ in intervals]
        if words is not None:
            for row, indices in zip(rows, word_indices, strict=True):
                row["text"] = row["transcript"] = " ".join(words[indices]) or None
        # A segment without words gets one query, its own interval, so that it keeps its audio and video.
        queries = [
            word_intervals[indices] if len(indices) else interval[None]
            for indices, interval in zip(word_indices, intervals, strict=True)
        ]
        for role in entries.keys() - {"words"}:
            features, frame_intervals = entries[role]
            if role == "text":
                # The middle half of a word finds its vector even if the two files round its ends differently.
                midsections = word_intervals[np.concatenate(word_indices)] @ [[0.75, 0.25], [0.25, 0.75]]
                sequences = _split_like(compute_interval_means(midsections, features, frame_intervals), word_indices)
            elif self.aligned:
                means = compute_interval_means(np.concatenate(queries), features, frame_intervals)
                sequences = _split_like(means, queries)
            else:
                sequences = [features[indices] for indices in _group_overlaps(intervals, frame_intervals)]
            for row, sequence in zip(rows, sequences, strict=True):
                row[role] = discard_placeholder(sequence)
        return rows

    def _get_words(self, entries: dict[str, tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the words, or None if there are only word vectors, and their intervals. Pauses are removed."""
        if "words" in entries and len(entries["words"][0]):
            tokens, intervals = entries["words"]
            words = np.array(decode_strings(tokens))
            is_word = ~np.isin(words, PAUSE_TOKENS)
            return words[is_word], intervals[is_word]
        vectors, intervals = entries.get("text", (np.empty((0, 0)), np.empty((0, 2))))
        if self.pause_vector is None:
            return None, intervals
        return None, intervals[(vectors != self.pause_vector).any(axis=1)]


def _align_in_process(aligner: _Aligner, tasks: Iterable[_Task]) -> Iterator[Row]:
    try:
        for task in tasks:
            yield from aligner.align_video(*task)
    finally:
        for file in aligner.files.values():
            file.close()


def _align_in_pool(aligner: _Aligner, tasks: Iterable[_Task], worker_count: int) -> Iterator[Row]:
    """Use processes, since h5py has one lock for all threads. Few tasks are in flight, which bounds memory."""
    with ProcessPoolExecutor(worker_count, initializer=_initialize_worker, initargs=(aligner,)) as pool:
        futures: deque[Future[list[Row]]] = deque()
        try:
            for task in tasks:
                futures.append(pool.submit(_align_in_worker, task))
                if len(futures) > 4 * worker_count:
                    yield from futures.popleft().result()
            while futures:
                yield from futures.popleft().result()
        except BrokenProcessPool:
            raise OSError("A worker process that aligns videos was terminated. Try again with --workers 1.") from None


_worker_aligner: _Aligner


def _initialize_worker(aligner: _Aligner) -> None:
    global _worker_aligner
    _worker_aligner = aligner
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked worker inherits the parent's handler

    def wait_for_parent() -> None:
        # An orphan would wait for tasks forever, holding the output lock that it inherited.
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _align_in_worker(task: _Task) -> list[Row]:
    return _worker_aligner.align_video(*task)
