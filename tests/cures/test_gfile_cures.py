"""tf.io.gfile deletes and looks from C++, and gets the same cures."""

from support.tensorflow_jobs import results

CASES = """
    gfile = tf.io.gfile

    @case
    def rmtree():
        gfile.makedirs("top/run")
        with open("top/run/events", "w"):
            pass
        with open("top/run/events"):
            gfile.rmtree("top/run")
            return gfile.listdir("top")

    @case
    def rename():
        with open("draft", "w"):
            pass
        gfile.rename("draft", "final")
        return gfile.exists("final")
"""


def test_open_files_and_late_names(mount, jobs):
    folders = {name: mount(name).path for name in ("nfs-silly", "smb-open", "rename-lag")}
    found, _ = results(jobs, CASES, folders, python="old")
    assert found == {name: {"rmtree": [], "rename": True} for name in folders}
    assert results(jobs, CASES, {"nfs": mount("nfs-silly").path}, python="old", shim=False)[0]["nfs"]["rmtree"] != []
