import multiprocessing
import time

from clickloom_featurestore.concurrency.forks import fork_safe
from clickloom_featurestore.storage.locks import exclusive, try_exclusive
from tests.conftest import wait_until


@fork_safe
def hold(folder):
    with exclusive(folder / "lock"):
        (folder / "held").touch()
        time.sleep(120)


def test_the_new_interpreter_ends_when_its_caller_is_killed(tmp_path):
    def is_free():
        with try_exclusive(tmp_path / "lock") as taken:
            return taken

    caller = multiprocessing.get_context("fork").Process(target=hold, args=(tmp_path,))
    caller.start()
    wait_until((tmp_path / "held").exists)
    assert not is_free()
    caller.kill()
    caller.join()
    wait_until(is_free, seconds=60)
