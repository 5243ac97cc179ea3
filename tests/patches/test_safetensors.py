"""safetensors saves and loads from Rust."""

import errno
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

SAVE = """
    import pathlib, sys, numpy as np
    from safetensors.numpy import load_file, save_file
    for folder in sys.argv[1:]:
        path = pathlib.Path(folder, "é #1?.safetensors")
        try:
            for number in (1, 2):
                save_file({"w": np.full(1000, number)}, path, metadata={"number": str(number)})
            print(load_file(path)["w"].tolist() == [2] * 1000)
        except Exception:
            print(False)
"""
FAILING = "hdfs azureml s3 s3-nodelete databricks rclone".split()


def test_saving_and_saving_again(jobs, mount):
    mounts = {profile: mount(profile) for profile in [*FAILING, "alluxio", "no-metadata", "healthy"]}
    for m in mounts.values():
        (m.path / "native").mkdir(), (m.path / "new").mkdir()
    native = jobs.run(SAVE, *(mounts[profile].path / "native" for profile in FAILING), shim=False)
    assert native.stdout.split() == ["False"] * len(FAILING)

    done = jobs.run(SAVE, *(m.path / "new" for m in mounts.values()))
    assert done.stdout.split() == ["True"] * len(mounts)
    for profile, m in mounts.items():
        assert (str(m.path) in done.stderr) == (profile in [*FAILING, "alluxio"])
        assert load_file(m.backing / "new/é #1?.safetensors")["w"].tolist() == [2] * 1000
        assert len(os.listdir(m.backing / "new")) == 1 or profile == "s3-nodelete"
    assert not list(jobs.scratch.rglob("*.safetensors"))


def test_framework_modules_that_were_imported_first(jobs, mount):
    m = mount("s3")
    code = """
        import os, pickle, sys, torch, safetensors, safetensors.numpy, safetensors.torch
        from safetensors import safe_open, serialize_file
        import fsshim.auto
        os.chdir(sys.argv[1])
        safetensors.torch.save_file({"w": torch.ones(3)}, filename="torch")
        safetensors.numpy.save_file({"w": torch.ones(3).numpy()}, "numpy")
        with safe_open(filename="torch", framework="pt") as file:
            assert isinstance(file, safe_open) and file.get_tensor("w").sum() == 3
        assert pickle.loads(pickle.dumps(serialize_file)) is serialize_file
    """
    jobs.run(code, m.path, shim=False)
    assert [load_file(path)["w"].sum() for path in m.backing.iterdir()] == [3, 3]


def test_errors_and_links_are_as_on_a_disk(jobs, mount, tmp_path):
    m = mount("healthy", rename=errno.EROFS)
    code = """
        import os, sys, numpy as np
        from safetensors.numpy import load_file, save_file
        os.chdir(sys.argv[1])
        save_file({"w": np.zeros(1)}, "blob")
        os.symlink("blob", "link")
        save_file({"w": np.ones(1)}, "link")
        print(load_file("blob"), load_file("link"))
        for call in (
            lambda: save_file({}, "missing/file"),
            lambda: save_file({}, b"bytes"),
            lambda: save_file({}, "blob", metadata={"not text": 1}),
            lambda: load_file("missing"),
        ):
            try:
                call()
            except Exception as error:
                print(type(error))
        print(load_file("blob"), sorted(os.listdir()))
    """
    assert jobs.run(code, m.path).stdout == jobs.run(code, tmp_path, shim=False).stdout


@pytest.mark.parametrize("python", ["old", "current"])
def test_loading_without_shared_mmap(jobs, mount, python):
    """The old release maps the file shared. The current one maps it privately, and needs no copy."""
    m = mount("databricks")
    save_file({"w": np.arange(5)}, m.backing / "a")
    code = "import sys, safetensors.numpy; print(safetensors.numpy.load_file(sys.argv[1])['w'])"
    native = jobs.run(code, m.path / "a", python=python, shim=False, check=False)
    done = jobs.run(code, m.path / "a", python=python)
    assert done.stdout == "[0 1 2 3 4]\n"
    assert ("No such device" in native.stderr) == ("local copy" in done.stderr) == (python == "old")
    assert os.listdir(m.backing) == ["a"] and not list(jobs.scratch.rglob("a"))
