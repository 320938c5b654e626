from pathlib import Path

from recordings import create_tone, write_wav

import mmseq2set
from mmseq2set.media.transcription import Transcriber
from mmseq2set.media.transcripts import with_transcripts


def test_only_missing_texts_are_transcribed_and_results_are_cached(tmp_path, monkeypatch):
    transcribed_paths = []

    def transcribe_paths(self, paths):
        transcribed_paths.extend(paths)
        return [None if Path(path).stem == "3" else f"¡{Path(path).stem}!" for path in paths]

    monkeypatch.setattr(Transcriber, "__call__", transcribe_paths)
    monkeypatch.setenv("MMSEQ2SET_CACHE", str(tmp_path / "cache"))
    for index in range(4):
        write_wav(tmp_path / f"{index}.wav", create_tone(0.1, 300 + index))
    table_path = tmp_path / "rows.csv"
    table_path.write_text(
        "mood,split,clip,message\na,train,0.wav,hi\nb,train,1.wav,\na,validation,2.wav,\nb,validation,3.wav,\n"
    )
    for name, columns, first_text in [("with_text", {"text": "message"}, "hi"), ("without_text", {}, "¡0!")]:
        mmseq2set.prepare_table(table_path, tmp_path / name, one_of="mood", audio="clip", **columns)
        data = with_transcripts(tmp_path / name)
        assert [text for split in data.splits.values() for text in split["text"]] == [first_text, "¡1!", "¡2!", None]
        assert {modality.name for modality in data.schema.modalities} == {"text", "audio"}
    assert len(transcribed_paths) == 4
