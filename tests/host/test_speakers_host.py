import pytest

from support import host
from support.speakers import assert_diarizes_offline, embedding_model

pytestmark = pytest.mark.host


def test_bundled_speaker_models_run_with_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEAKER_MODEL", embedding_model(tmp_path))
    repo = host.staged("whisper_fr", tmp_path / "repo", bundle=True)
    assert_diarizes_offline(repo, host.host_python("whisper_fr"))
