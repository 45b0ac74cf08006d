"""A state that cannot be read never opens the server, and HAIZEN_HOME is its owner's alone."""

import asyncio
import shutil
import stat
import time

import pytest
from managed import managed, model
from support import error_line, message_of, wait_until

from haizen.core.errors import SetupError
from haizen.core.specs import NewKey
from haizen.host.files import cache_folder
from haizen.host.local_servers import announced
from haizen.server.state.base import StateUnavailable
from haizen.server.state.keys import REFRESH_SECONDS, Keys, create_key
from haizen.server.state.sqlite import Store


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HAIZEN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def store_with_a_key():
    asyncio.run(create_key(store := Store(), NewKey("web")))
    return store


def copy_of_a_database_in_use(own_home):
    """As a careless backup makes it, without the write-ahead log."""
    store = store_with_a_key()
    data = store.path.read_bytes()
    store._open().close()
    shutil.rmtree(own_home / "state")
    (own_home / "state").mkdir()
    return store.path, data


def with_a_hidden_key(data):
    """Its index no longer leads to the key, so SQLite finds none and reports no error."""
    head, _, tail = data.rpartition(b"keyweb")
    return head + b"kezweb" + tail


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:1], "holds no state"),
        (lambda data: data[:4096], "malformed"),
        (lambda data: data[:4096] + bytes(len(data) - 4096), "damaged|malformed"),
        (lambda data: bytes(len(data)), "not a database"),
        (with_a_hidden_key, "is damaged"),
    ],
)
def test_a_damaged_database_is_refused_and_left_as_it_is(own_home, damage, cause):
    path, data = copy_of_a_database_in_use(own_home)
    path.write_bytes(damage(data))
    for use in (lambda: Keys(Store()), store_with_a_key):
        with pytest.raises(SetupError, match=cause):
            use()
    assert path.read_bytes() == damage(data)


def test_a_database_without_its_log_still_has_its_keys(own_home):
    path, data = copy_of_a_database_in_use(own_home)
    path.write_bytes(data)
    assert Keys(Store()).are_needed


@pytest.mark.parametrize("link", ["", "state", "state/state.db"])
def test_a_link_to_a_disk_that_is_not_mounted_is_no_empty_state(own_home, link):
    (own_home / link).parent.mkdir(parents=True, exist_ok=True)
    (own_home / link).symlink_to(own_home.parent / "unmounted")
    with pytest.raises(SetupError, match="leads nowhere"):
        Keys(Store())


def test_a_server_does_not_start_on_a_state_that_it_cannot_look_into(own_home):
    own_home.mkdir()
    (own_home / "state").touch()  # Unlike a folder's mode, this stops root too.
    assert "state.db: Not a directory" in error_line("serve", model(own_home.parent, "x"), "--port", 0)


def test_a_running_server_closes_while_its_state_cannot_be_read(own_home):
    with managed(own_home, model(own_home.parent / "m", "2 * x")) as server:
        assert server.answer(json=1) == 2
        (own_home / "state").mkdir(exist_ok=True)
        (own_home / "state/state.db").touch()
        wait_until(lambda: server.post(json=1).status_code != 200)
        assert "cannot read its keys" in message_of(server.post(json=1), 503)
        assert server.get("/health/live").status_code == 200
        assert "state.db is empty" in server.log
        (own_home / "state/state.db").unlink()
        wait_until(lambda: server.post(json=1).status_code == 200)


def test_a_database_that_is_replaced_under_a_server_closes_it(own_home):
    (store := Store()).put("endpoint", "none", {})
    keys, open_to_all = Keys(store), Keys(store, guards_predictions=False)
    assert not keys.must_show_one("predict")
    shutil.rmtree(own_home)
    store_with_a_key()
    time.sleep(REFRESH_SECONDS)
    with pytest.raises(StateUnavailable):
        keys.must_show_one("predict")
    assert not open_to_all.must_show_one("predict")


def announce():
    with announced("http://127.0.0.1:1", "key", None):
        pass


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("use", [lambda: cache_folder("hub"), store_with_a_key, announce])
@pytest.mark.parametrize("was_open", [False, True])
def test_the_home_is_private_whatever_uses_it_first(own_home, use, was_open):
    for folder in (own_home, own_home / "cache", own_home / "state") if was_open else ():
        folder.mkdir()
        folder.chmod(0o755)
    use()
    assert {mode_of(each) for each in (own_home, *own_home.iterdir())} == {0o700}


def test_a_home_that_holds_other_files_keeps_its_mode_around_private_folders(own_home):
    (own_home / "public_html").mkdir(parents=True)
    for folder in (own_home, own_home / "public_html"):
        folder.chmod(0o755)
    cache_folder("hub")
    modes = [mode_of(own_home / name) for name in ("", "public_html", "cache")]
    assert modes == [0o755, 0o755, 0o700]
