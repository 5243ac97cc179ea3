"""Real detectron2 fetches weights, trains, resumes and evaluates, with its cache and output on a mount."""

import functools
import http.server
import json
import threading
import zipfile

import pytest

from support.lockers import names_in, two_hosts

PROFILES = ["nolocks-9", "hdfs", "azureml", "s3", "databricks", "gcsfuse", "alluxio", "rclone"]

JOB = """
import multiprocessing, os, sys, time, traceback

import numpy, torch
from PIL import Image
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import build_model

url, *folders = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)
Image.fromarray(numpy.random.RandomState(0).randint(0, 255, (64, 64, 3), "uint8")).save("image.png")
box = {"bbox": [8, 8, 48, 48], "bbox_mode": 0, "category_id": 0}
image = {"file_name": "image.png", "image_id": 1, "height": 64, "width": 64, "annotations": [box]}
DatasetCatalog.register("tiny", lambda: [image])
MetadataCatalog.get("tiny").thing_classes = ["thing"]
cfg = get_cfg()
cfg.merge_from_list([
    "SEED", 0, "MODEL.DEVICE", "cpu", "DATASETS.TRAIN", ("tiny",), "DATASETS.TEST", ("tiny",),
    "DATALOADER.NUM_WORKERS", 0, "SOLVER.IMS_PER_BATCH", 1, "SOLVER.STEPS", (), "SOLVER.BASE_LR", 1e-4,
    "INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MIN_SIZE_TEST", 64, "MODEL.PIXEL_STD", [57.0] * 3,
    "MODEL.RESNETS.WIDTH_PER_GROUP", 2, "MODEL.RESNETS.STEM_OUT_CHANNELS", 4, "MODEL.RESNETS.RES2_OUT_CHANNELS", 4,
    "MODEL.ROI_HEADS.NUM_CLASSES", 1, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 4,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN", 8, "MODEL.RPN.POST_NMS_TOPK_TEST", 8,
])
model = build_model(cfg)
weights = {name: value.clone() for name, value in model.state_dict().items()}
torch.save({"model": weights}, "weights.pth")


class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, name):
        return COCOEvaluator(name, output_dir=cfg.OUTPUT_DIR)


def rank(together):
    for value in model.state_dict().values():
        value.zero_()
    together.wait()
    DetectionCheckpointer(model).resume_or_load(cfg.MODEL.WEIGHTS, resume=False)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())


def train():
    default_setup(cfg, None)
    for start, end in ((0, 2), (2, 4)):
        cfg.SOLVER.MAX_ITER = end
        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=True)
        assert trainer.start_iter == start
        trainer.train()
        assert "bbox" in trainer._last_eval_results


def run(count, target, *args):
    processes = [multiprocessing.Process(target=target, args=args) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes), cfg.OUTPUT_DIR


if not os.environ.get("FSSHIM"):  # say who sleeps, in place of sleeping for an hour
    time.sleep = lambda _: sys.exit(f"sleeps in {traceback.extract_stack()[-2].filename}")
for folder in folders:
    os.environ["FVCORE_CACHE"] = f"{folder}/cache"
    cfg.OUTPUT_DIR = f"{folder}/output"
    cfg.MODEL.WEIGHTS = f"{url}/{os.path.basename(folder)}/weights.pth"
    run(8, rank, multiprocessing.Barrier(8))
    run(1, train)
"""


@pytest.fixture
def server(jobs):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            self.server.downloads.append(self.path)
            self.path = "/weights.pth"
            super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=jobs.cwd)) as server:
        server.downloads, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


OPTIONS = {"python": "detectron2", "env": {"no_proxy": "127.0.0.1", "OMP_NUM_THREADS": 1}, "timeout": 280}


def test_it_sleeps_without_fsshim(mount, jobs, server):
    done = jobs.run(JOB, server.url, mount("nolocks-9").path, shim=False, check=False, **OPTIONS)
    assert "sleeps in" in done.stderr and "portalocker" in done.stderr
    assert done.returncode and not server.downloads


def test_it_trains_and_one_of_eight_ranks_downloads(mount, jobs, server):
    mounts = [mount(profile) for profile in PROFILES]
    jobs.run(JOB, server.url, *[each.path for each in mounts], **OPTIONS)
    assert server.downloads == [f"/{each.path.name}/weights.pth" for each in mounts]
    for each in mounts:
        output = each.backing / "output"
        cached = each.backing / "cache" / each.path.name / "weights.pth"
        assert cached.read_bytes() == (jobs.cwd / "weights.pth").read_bytes()
        assert (output / "last_checkpoint").read_text() == "model_final.pth"
        assert zipfile.ZipFile(output / "model_final.pth").testzip() is None
        rows = [json.loads(line) for line in (output / "metrics.json").read_text().splitlines()]
        assert [row["iteration"] for row in rows if "total_loss" in row] == [1, 3]
        assert (output / "log.txt").read_text().count("Starting training from iteration") == 2
        assert len(json.loads((output / "tiny_coco_format.json").read_text())["annotations"]) == 1
        assert not [name for name in names_in(each.backing) if "fsshim" in name]


def test_one_download_on_two_hosts_with_the_oldest_iopath_and_portalocker(mount, jobs, server):
    code = """
        import sys
        from iopath.common.file_io import HTTPURLHandler, PathManager

        manager = PathManager()
        manager.register_handler(HTTPURLHandler())
        print("ready")
        input()
        with manager.open(sys.argv[1]) as file:
            assert file.read() == "weights" * 100_000
    """
    (jobs.cwd / "weights.pth").write_text("weights" * 100_000)
    ranks = []
    for number, each in enumerate(two_hosts(mount, "nolocks-9") * 4):
        env = {"FVCORE_CACHE": each.path, "no_proxy": "127.0.0.1"}
        ranks.append(jobs.start(code, f"{server.url}/weights.pth", python="old", host=f"h{number % 2}", env=env))
    for rank in ranks:
        rank.expect("ready")
    for rank in ranks:
        rank.send()
    for rank in ranks:
        rank.finish()
    assert server.downloads == ["/weights.pth"]
