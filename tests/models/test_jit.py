import os
import subprocess
import sys

SOURCE = """
from clickloom_models.jit import kernel

@kernel
def double(number):
    return 2 * number

print(double(21))
"""


def test_kernel_runs_where_no_folder_can_hold_its_cache(tmp_path):
    (tmp_path / "program.py").write_text(SOURCE)
    (blocked := tmp_path / "__pycache__").touch()  # a file stops even root from making the folder
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    command = [sys.executable, tmp_path / "program.py"]
    assert subprocess.check_output(command, env=os.environ | places) == b"42\n"
    assert not list(tmp_path.rglob("*.nbi"))
