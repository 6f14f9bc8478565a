"""Files that are never seen half written."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from irflow_runtime.errors import ArtifactError


def cache_folder() -> Path:
    """The root of irflow's caches."""
    import platformdirs

    return Path(os.environ.get("IRFLOW_CACHE_DIR") or platformdirs.user_cache_dir("irflow"))


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)) or not text:
        raise ArtifactError(f"expected a file's path, got {path!r:.80}")
    return Path(text)


def write_atomically(path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview]) -> None:
    """Replaces the file once all of it is on disk. If that fails, what was there stays."""
    given = as_path(path)
    destination = Path(os.path.realpath(given))
    temporary = destination.parent / f".{destination.name[:40]}.{os.urandom(6).hex()}.part"
    try:
        if given.exists() and not given.is_file():
            # A pipe or a device, such as /dev/stdout, must not be replaced.
            with given.open("wb") as file:
                file.writelines(chunks)
            return
        with temporary.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, destination)
    except OSError as error:
        raise ArtifactError(f"cannot write {given}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
