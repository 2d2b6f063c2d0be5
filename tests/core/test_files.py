import os
import stat

import processes
import pytest

from blockwright.core.files import atomic_path, write_bytes


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["file", "n" * 250], ids=["short", "long"])
def test_the_old_content_stays_until_the_block_ends(tmp_path, name):
    path = tmp_path / name
    write_bytes(str(path), b"old")
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"new")
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with atomic_path(path) as temporary:
            temporary.write_bytes(b"half")
            raise KeyboardInterrupt

    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_what_a_killed_writer_left_is_removed_but_a_live_ones_is_not(tmp_path):
    path, others = tmp_path / "file", [tmp_path / ".file.tmp", tmp_path / ".a.0123456789ab.tmp"]
    for other in others:
        other.touch()
    with atomic_path(path) as live:
        live.write_bytes(b"live")
        processes.run(f"""
            import os
            from blockwright.core.files import atomic_path

            with atomic_path({str(path)!r}) as temporary:
                temporary.write_bytes(b"half")
                os._exit(0)
        """)
        (tmp_path / ".file.0123456789ab.tmp").touch()  # as version 1 left them
        assert len(list(tmp_path.glob(".file.*.tmp"))) == 3
        write_bytes(path, b"new")
        assert list(tmp_path.glob(".file.*.tmp")) == [live.parent]
    assert path.read_bytes() == b"live"
    assert set(tmp_path.iterdir()) == {path, *others}


def test_permissions_are_the_usual_ones_or_the_old_ones(tmp_path):
    path, usual = tmp_path / "file", tmp_path / "usual"
    usual.touch()
    with atomic_path(path) as temporary:
        temporary.chmod(0o600)
    assert mode_of(path) == mode_of(usual)
    path.chmod(0o640)
    write_bytes(path, b"new")
    assert mode_of(path) == 0o640


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_errors_name_the_path_that_was_given(tmp_path):
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        write_bytes(tmp_path, b"")
    with pytest.raises(FileNotFoundError) as caught:
        write_bytes(tmp_path / "missing" / "file", b"")
    assert caught.value.filename == str(tmp_path / "missing" / "file")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        write_bytes(tmp_path / "pipe", b"")
    assert (tmp_path / "pipe").is_fifo()
