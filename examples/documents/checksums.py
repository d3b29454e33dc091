"""The handlers of checksums.json. From this directory:

fanflow run checksums.json '{"data": {"folder": "."}}' --handlers checksums.py
"""

import hashlib
from pathlib import Path
from typing import Any

from fanflow import step
from fanflow.documents import Call, HandlerError, handler


@step(max_attempts=1)
def list_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file())


@handler("sha256", expressions=["file"])
def sha256(call: Call, input: dict[str, Any]) -> None:
    path = Path(call.evaluate(input["file"]))
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise HandlerError("IO_ERROR", f"cannot read {path}: {error.strerror}") from error
    call.set(input["to"], {"file": path.name, "sha256": digest.hexdigest()})
