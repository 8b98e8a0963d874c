import os
import pathlib
import secrets
import shutil


def write_whole(path: str | os.PathLike, contents: bytes) -> None:
    """Writes a file so that it is either new and complete, or as it was."""
    if os.path.exists(path) and not os.path.isfile(path):
        pathlib.Path(path).write_bytes(contents)  # a pipe or a device must not be replaced
        return
    target = pathlib.Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}, since its folder does not exist.")
    draft = target.with_name(f".ctmem-{secrets.token_hex(6)}")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
