import platformdirs

from sooner._system import cache_folder


def test_the_cache_folder_is_the_variable_or_the_platforms_and_is_not_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOONER_CACHE_DIR", "mine")
    assert cache_folder() == tmp_path / "mine"
    assert not cache_folder().exists()
    monkeypatch.setenv("SOONER_CACHE_DIR", "")
    assert cache_folder() == platformdirs.user_cache_path("sooner")
