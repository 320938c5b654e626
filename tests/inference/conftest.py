import pytest
from inference.multimodal_run import get_multimodal_run
from transformers import pipeline


@pytest.fixture(scope="session", name="run")
def provide_run():
    return get_multimodal_run()


@pytest.fixture(scope="session", name="classify")
def create_pipeline(run):
    return pipeline("label-set-prediction", model=run.model, device="cpu")


@pytest.fixture(name="transcribed_values")
def mock_transcriber(monkeypatch):
    """Replace Whisper with a mock that returns "we won", and return the list of the values that it receives."""
    transcribed_values = []

    def transcribe_values(self, values):
        transcribed_values.extend(map(str, values))
        return ["we won"] * len(values)

    monkeypatch.setattr("mmseq2set.media.transcription.Transcriber.__call__", transcribe_values)
    return transcribed_values
