"""fsshim never makes a job wait for ever."""

from support.trees import contents
from support.waiting import eventually


def test_a_dead_jobs_rows_and_their_hung_mount_do_not_hold_up_another_job(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    dead = jobs.start("log = open('log', 'a'); print('new', file=log, flush=True); print(); input()", cwd=m.path)
    dead.expect()
    jobs.kill_everything(dead)
    with m.pause():
        jobs.run("import subprocess; subprocess.run(['true'])", timeout=30)
        jobs.run("import os; os.fork() and os.wait()", timeout=30)
    jobs.cli("recover", check=False)
    assert eventually(lambda: contents(m.backing) == {"log": b"old\nnew\n"})


def test_the_collector_may_run_on_any_thread_while_h5pys_lock_is_held(mount, jobs):
    m = mount("s3")
    (m.backing / "log").write_text("old\n")
    code = """
        import gc, os, time
        import h5py

        def while_h5py_is_locked(_):
            print("new", file=log, flush=True)
            gc.collect()
            gc.disable()
            garbage = [model["x"]]
            garbage.append(garbage)
            del garbage
            # A few allocations from now: whichever thread wakes during the sleep collects the dataset.
            gc.set_threshold(gc.get_count()[0] + 5)
            gc.enable()
            time.sleep(7)
            log.close()

        log = open("log", "a")
        with h5py.File("model.h5", "w") as model:
            model["x"] = 1
            model.flush()
            model.flush()
            model.visit(while_h5py_is_locked)
    """
    jobs.run(code, cwd=m.path, timeout=60)
    assert (m.backing / "log").read_text() == "old\nnew\n"


def test_os_exit_while_another_thread_publishes(mount, jobs):
    m = mount("sequential")  # where a flush writes nothing to the mount
    for name in "first", "second":
        (m.backing / name).write_text("old\n")
    code = """
        import os, threading

        first, second = open("first", "a"), open("second", "a")
        print("open")
        input()
        for log in first, second:
            print("new", file=log, flush=True)
        threading.Thread(target=first.close).start()
        input()
        print("leaving")
        os._exit(0)
    """
    job = jobs.start(code, cwd=m.path)
    job.expect("open")
    with m.pause(kinds="write") as pause:
        job.send()
        pause.wait()
        job.send()
        job.expect("leaving")
    job.finish(timeout=40)
    assert eventually(lambda: contents(m.backing) == dict.fromkeys(["first", "second"], b"old\nnew\n"))
