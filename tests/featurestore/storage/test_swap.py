import signal
import subprocess
import sys

import pytest

from clickloom_featurestore.storage.swap import finish_swap

SWAP_AND_DIE = """
import os, signal, sys
from pathlib import Path
from clickloom_featurestore.storage.swap import swap_in

renames = iter(range(99))
def die(event, _):
    if event == "os.rename" and next(renames) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
swap_in(Path(sys.argv[1], "old"), Path(sys.argv[1], "new"))
"""


@pytest.mark.parametrize("renames", range(5))
def test_kill_at_any_rename_leaves_all_old_parts_or_all_new(tmp_path, renames):
    for side in ("old", "new"):
        for part in ("log", "counters"):
            (tmp_path / side / part).mkdir(parents=True)
            (tmp_path / side / part / "side").write_text(side)
    killed = subprocess.run([sys.executable, "-c", SWAP_AND_DIE, tmp_path, str(renames)])
    assert killed.returncode == -signal.SIGKILL
    finish_swap(state := tmp_path / "old")
    assert [path.read_text() for path in state.rglob("side")] == ["new" if renames else "old"] * 2
