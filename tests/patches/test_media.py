"""cv2.VideoWriter and soundfile, which go back for their headers."""

import hashlib
import shutil

import pytest

from support.trees import contents, copies_in

VIDEO = """
    import os, pathlib, sys, threading
    import cv2, numpy as np
    os.chdir(sys.argv[1])
    FORMAT = cv2.VideoWriter.fourcc(*"mp4v"), 10, (640, 480)
    NOISE = np.random.RandomState(0).randint(0, 256, (5, 480, 640, 3), "uint8")  # more than FFmpeg buffers

    def filled(writer, frames=5):
        for frame in NOISE[:frames]:
            writer.write(frame)
        return writer

    for frames in 2, 5:
        filled(cv2.VideoWriter("é released.mp4", *FORMAT), frames).release()
    print(cv2.VideoCapture("é released.mp4").get(cv2.CAP_PROP_FRAME_COUNT))
    filled(cv2.VideoWriter(pathlib.Path("dropped.avi"), *FORMAT))
    print(cv2.VideoCapture("dropped.avi").get(cv2.CAP_PROP_FRAME_COUNT))

    writer = cv2.VideoWriter()
    for name in "first.mp4", "never released.mov":
        print(writer.open(filename=name, fourcc=FORMAT[0], fps=10, frameSize=FORMAT[2]))
        filled(writer)
    threading.Thread(target=lambda kept: threading.Event().wait(), args=[writer], daemon=True).start()
    print(cv2.VideoWriter("missing/a.mp4", *FORMAT).isOpened(), cv2.VideoWriter, isinstance(writer, cv2.VideoWriter))
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    filled(writer)
"""
SOUND = """
    import os, pathlib, sys
    import numpy as np, soundfile
    os.chdir(sys.argv[1])
    tone = np.sin(np.arange(20_000) / 9) / 2

    for name in "é tone.wav", pathlib.Path("tone.flac"), b"tone.aiff":
        for length in 20_000, 9_000:
            soundfile.write(name, tone[:length], 8000)
        print(len(soundfile.read(name)[0]))
    with soundfile.SoundFile("é tone.wav", "r+") as file:
        file.seek(0, soundfile.SEEK_END)
        file.write(tone)
    with open("through open.wav", "wb") as file:
        soundfile.write(file, tone, 8000)
    soundfile.SoundFile("dropped.flac", "x", 8000, 1).write(tone)
    print(soundfile.info("dropped.flac").frames)
    for name, mode in ("dropped.flac", "x"), ("missing/a.wav", "w"):
        try:
            soundfile.SoundFile(name, mode, 8000, 1)
        except (OSError, RuntimeError) as error:
            print(error)
    left_open = soundfile.SoundFile("never closed.flac", "w", 8000, 1)
    left_open.write(tone)
    print(left_open.name, left_open.mode)
"""


def digests(folder):
    return {name: hashlib.sha256(data).hexdigest() for name, data in contents(folder).items()}


@pytest.mark.parametrize("code", [VIDEO, SOUND], ids=["cv2", "soundfile"])
def test_the_mount_gets_what_a_disk_would(code, mount, jobs, tmp_path):
    # A daemon thread keeps the last video from ever being released, so the disk is given a hand.
    on_disk = jobs.run(code + "    writer.release()" * (code is VIDEO), tmp_path, shim=False)
    expected = digests(tmp_path)
    refusing = mount("hdfs")
    jobs.run(code, refusing.path, shim=False, check=False)
    assert not [name for name, data in digests(refusing.backing).items() if data == expected[name]]

    for profile in "hdfs", "s3", "alluxio":
        m = mount(profile)
        assert jobs.run(code, m.path).stdout == on_disk.stdout
        assert digests(m.backing) == expected
    assert not copies_in(jobs.scratch)


@pytest.mark.parametrize("code", [VIDEO, SOUND], ids=["cv2", "soundfile"])
def test_a_healthy_mount_is_written_directly(code, mount, jobs):
    assert "fsshim" not in jobs.run(code, mount("healthy").path).stderr


def test_a_writer_that_cannot_start_leaves_the_old_file(mount, jobs):
    m = mount("hdfs")
    for name in "old.mp4", "old.flac":
        shutil.copy(__file__, m.backing / name)
    before = contents(m.backing)
    code = """
        import cv2, soundfile
        for name in "old.mp4", "new.mp4":
            assert not cv2.VideoWriter(name, cv2.VideoWriter_fourcc(*"none"), 10, (64, 48)).isOpened()
        try:
            soundfile.SoundFile("old.flac", "r+")
        except RuntimeError:
            print("refused")
    """
    assert jobs.run(code, cwd=m.path).stdout == "refused\n"
    assert contents(m.backing) == before
