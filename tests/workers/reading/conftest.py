import pytest

from clickloom_workers.reading import content, files, sorting


@pytest.fixture
def small_buffers(monkeypatch):
    """A few hundred records then take many chunks, sorted runs, merge passes and batches."""
    monkeypatch.setattr(content, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(sorting, "RUN_BYTES", 20_000)
    monkeypatch.setattr(sorting, "BLOCK_BYTES", 8000)
    monkeypatch.setattr(sorting, "MAX_OPEN_BLOCKS", 3)
    monkeypatch.setattr(files, "SET_ASIDE_BYTES", 4000)
    monkeypatch.setattr(files, "MIN_BATCH_EVENTS", 40)
