"""Importing TensorFlow takes seconds, so one job runs every case in every folder."""

import json
import textwrap

VERSIONS = ["old", "current"]

HEAD = """
import json, os, sys, traceback
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
import tensorflow as tf
from tensorflow.python.lib.io import file_io

IS_OLD = tf.__version__.startswith(("2.3.", "2.4."))
cases = []
case = cases.append

def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (tf.errors.OpError, OSError, ValueError) as error:
        traceback.print_exc()
        return type(error).__name__
"""
TAIL = """
found = {}
for number, (label, folder) in enumerate(json.loads(sys.argv[1]).items()):
    for function in cases:
        here = os.path.join(folder, function.__name__)
        os.makedirs(here, exist_ok=True)
        os.chdir(here)
        found.setdefault(label, {})[function.__name__] = outcome(function)
print(json.dumps(found))
"""


def results(jobs, code, folders, **options):
    """Run each `@case` of `code` in a folder of its own, `here`, below each of {label: folder}.

    Return {label: {case: its result, or the type of its error}}, and fsshim's lines on stderr.
    """
    folders = json.dumps({label: str(folder) for label, folder in folders.items()})
    job = jobs.run(HEAD + textwrap.dedent(code) + TAIL, folders, timeout=280, **options)
    print(job.stderr)
    said = "\n".join(line for line in job.stderr.splitlines() if line.startswith("fsshim:"))
    return json.loads(job.stdout.splitlines()[-1]), said
