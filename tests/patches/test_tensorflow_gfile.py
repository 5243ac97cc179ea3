"""tf.io.gfile and the summary writers."""

import signal

import pytest

from support.tensorflow_jobs import VERSIONS, results
from support.trees import DEFICIENT, contents, files_in

CALLS = """
import glob, pathlib, subprocess
gfile = tf.io.gfile

def put(name, text="new"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with gfile.GFile(name, "w") as file:
        file.write(text)

def get(name):
    with gfile.GFile(name) as file:
        return file.read()

@case
def rename_file():
    for number, rename in enumerate([gfile.rename, tf.compat.v1.gfile.Rename]):
        put("a é?#")
        rename("a é?#", f"b{number}")
    put("a")
    gfile.rename("file://" + os.path.abspath("a"), "file://" + os.path.abspath("c"))
    put("a")
    gfile.rename(b"a", pathlib.Path("d").absolute())

@case
def overwrite():
    put("a"), put("b", "old")
    gfile.rename("a", "b", overwrite=True)

@case
def rename_tree():
    put("a/x"), put("a/below/y"), os.mkdir("a/empty")
    gfile.rename("a/", "b")
    return sorted(gfile.listdir("b"))

@case
def refusals():
    put("a"), put("b", "old"), put("full/x"), put("tree/y")
    calls = [("a", "b"), ("missing", "c"), ("a", "missing/c"), ("a", "full", True)]
    calls += [("tree", "a", True), ("tree", "tree/inside"), ("nowhere://a", "nowhere://b"), (f"file://{here}/a", "c")]
    # POSIX allows either error, and rclone gives the second.
    not_empty = outcome(gfile.rename, "tree", "full", True) in ("FailedPreconditionError", "AlreadyExistsError")
    return not_empty, [outcome(gfile.rename, *arguments) for arguments in calls]

@case
def url():
    with gfile.GFile(f"ram://{number}a", "w") as file:
        file.write("in memory")
    gfile.rename(f"ram://{number}a", f"ram://{number}b")
    return get(f"ram://{number}b")

@case
def append():
    put("log", "head\\n")
    seen = []
    for row in range(3):
        with gfile.GFile("log", "a") as file:
            file.write(f"row {row}\\n")
            file.flush()
            seen.append([file.tell(), gfile.stat("log").length, get("log")])
    with open("log", "a") as file:
        file.write("from open\\n")
    gfile.copy("log", "copied")
    gfile.rename("log", "renamed")
    return seen, gfile.glob("*") == gfile.glob("[cr]*"), gfile.exists("log")

@case
def ops_read_appended_rows():
    put("log", "head\\n")
    with gfile.GFile("log", "a") as file:
        file.write("first\\n")
        file.flush()
        whole = tf.io.read_file("log").numpy().decode()
        file.write("second\\n")
        file.flush()
        return whole, [line.numpy().decode() for line in tf.data.TextLineDataset(tf.constant(["log"]))]

@case
def replace_pending():
    put("source", "short")
    for name in ["copied", "written", "deleted", "tree/deleted"]:
        put(name, "head")
        for _ in range(2):
            with gfile.GFile(name, "a") as file:
                file.write(" and a row")
    refused = outcome(gfile.copy, "source", "copied")
    gfile.copy("source", "copied", overwrite=True)
    file_io.write_string_to_file("written", "short")
    gfile.remove("deleted")
    gfile.rmtree("tree")
    return refused, get("copied"), get("written"), sorted(gfile.listdir("."))

@case
def write_atomically():
    for text in ["first", b"second"]:
        file_io.atomic_write_string_to_file("state", text)
    return outcome(file_io.atomic_write_string_to_file, "state", "third", overwrite=False)

@case
def summaries():
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    native, python = tf.summary.create_file_writer("events/native"), EventFileWriter("events/python")
    with tf.Graph().as_default():
        v1 = tf.compat.v1.summary.FileWriter("events/v1")
    for step in range(1, 7):
        with native.as_default():
            tf.summary.scalar("loss", 1.0, step=step)
        python.add_event(event_pb2.Event(step=step))
        v1.add_event(tf.compat.v1.Event(step=step))
        for writer in (native, python, v1):
            writer.flush()
        if step == 3:
            subprocess.run(["true"], check=True)  # on rclone, this ends the upload of every open file
    for writer in (native, python, v1):
        writer.close()
    read = tf.compat.v1.train.summary_iterator
    steps = [[event.step for event in read(name) if event.step] for name in sorted(glob.glob("events/*/*"))]
    gfile.rmtree("events")
    return steps
"""


@pytest.mark.parametrize("python", VERSIONS)
def test_every_mount_behaves_as_a_plain_disk(jobs, mount, tmp_path, python):
    broken = {profile: mount(profile).path for profile in ["azureml", "hdfs", "s3", "gcsfuse", "rclone"]}
    native, _ = results(jobs, CALLS, {"disk": tmp_path, **broken}, python=python, shim=False)
    assert native["azureml"]["rename_file"] == "PermissionDeniedError"
    assert native["hdfs"]["overwrite"] == "UnknownError"
    assert native["gcsfuse"]["rename_tree"] == "ResourceExhaustedError"
    assert native["s3"]["append"] == "PermissionDeniedError"
    assert native["rclone"]["summaries"] == "FailedPreconditionError"
    assert native["disk"]["summaries"] == [list(range(1, 7))] * 3

    mounts = {profile: mount(profile) for profile in ["healthy", *DEFICIENT]}
    shimmed, stderr = results(jobs, CALLS, {name: each.path for name, each in mounts.items()}, python=python)
    assert shimmed == dict.fromkeys(mounts, native["disk"])
    for profile, each in mounts.items():
        assert contents(each.path) == contents(tmp_path), profile
        assert files_in(each.backing) == files_in(tmp_path), profile
    assert str(mounts["healthy"].path) not in stderr


def test_reopening_to_append_is_not_quadratic(jobs, mount):
    s3 = mount("s3")
    code = """
        import sys, tensorflow as tf

        for row in range(1000):
            with tf.io.gfile.GFile(sys.argv[1], "ab") as file:
                file.write(b"%999d\\n" % row)
            assert tf.io.gfile.stat(sys.argv[1]).length == 1000 * (row + 1)
            assert tf.io.gfile.GFile(sys.argv[1], "rb").readline() == b"%999d\\n" % 0
    """
    jobs.run(code, s3.path / "log", python="old")
    assert contents(s3.backing) == {"log": b"".join(b"%999d\n" % row for row in range(1000))}
    assert s3.bytes_written < 20 * 1_000_000


def test_a_handlers_timeout_reaches_the_job_as_it_is(jobs, mount):
    m = mount("hdfs")
    code = """
        import signal, tensorflow as tf

        def time_out(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_out)
        file = tf.io.gfile.GFile("file", "wb")
        file.write(b"first")
        print("ready")
        input()
        try:
            while True:
                file.write(bytes(1 << 16))
        except TimeoutError:
            print("timed out")
    """
    job = jobs.start(code, cwd=m.path, python="old")
    job.expect("ready")
    with m.pause(kinds="write") as pause:
        job.send()
        pause.wait()
        job.send_signal(signal.SIGALRM)
    assert "timed out" in job.finish().stdout
