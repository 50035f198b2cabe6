"""The names of log folders and of the files in them."""

import os
import re
import secrets
import time
from pathlib import Path

FILE_NAME = "log.jsonl"


def new_run_folder(root: str | os.PathLike[str], name: str) -> Path:
    """A path that no other run has. It is not `{root}/curv`, which would shadow the package."""
    return Path(root, "runs", "curv", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def optimizer_folder(folder: Path, number: int) -> Path:
    """Where the log of a script's optimizer goes. They are numbered from 1, in the order of their first steps."""
    return folder if number == 1 else folder / f"optimizer-{number}"


def rank_log(folder: Path, rank: int) -> Path:
    return folder / (f"log.rank-{rank}.jsonl" if rank else FILE_NAME)


def rank_logs(folder: Path) -> dict[int, Path]:
    """The logs in this folder, in the order of their ranks."""
    matches = (re.fullmatch(r"log(?:\.rank-(\d+))?\.jsonl", path.name) for path in folder.glob("log*.jsonl"))
    return {rank: rank_log(folder, rank) for rank in sorted(int(match[1] or 0) for match in matches if match)}
