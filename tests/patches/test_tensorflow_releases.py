"""TensorFlow 2.3, whose modules are laid out differently, and a release that a patch does not fit."""

from test_tensorflow_checkpoints import SAVES

from support.tensorflow_jobs import results
from support.trees import contents

MISFIT = """
    import fsshim, tensorflow as tf
    from tensorflow.python.saved_model import save
    del save._build_meta_graph
    fsshim.install()
    print(fsshim.status()["patches"]["tensorflow"])
    print(tf.train.load_variable(tf.train.Checkpoint(v=tf.Variable(7)).save("c"), "v/.ATTRIBUTES/VARIABLE_VALUE"))
"""


def test_every_way_of_saving_in_2_3(jobs, mount, tmp_path):
    options = {"python": "tensorflow23"}
    native, _ = results(jobs, SAVES, {"disk": tmp_path, "azureml": mount("azureml").path}, shim=False, **options)
    assert native["disk"]["write_in_function"] == [["HERE/c", [1, -1]], ["HERE/c", [2, -2]]]
    assert native["azureml"]["write"] == native["azureml"]["saved_model"] == "PermissionDeniedError"

    m = mount("azureml")
    shimmed, said = results(jobs, SAVES, {"disk": jobs.cwd, "azureml": m.path}, **options)
    assert shimmed == dict.fromkeys(("disk", "azureml"), native["disk"]) and "skipped" not in said
    assert contents(m.backing).keys() == contents(tmp_path).keys()


def test_a_patch_that_does_not_fit_is_skipped_before_any_save(jobs):
    done = jobs.run(MISFIT, python="tensorflow23", shim=False)
    assert done.stdout.splitlines() == ["skipped: KeyError('_build_meta_graph')", "7"]
    assert done.stderr.count("fsshim: ") == 1
