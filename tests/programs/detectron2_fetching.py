"""Ranks of detectron2 fetch weights into one cache, under portalocker, then save and resume. See case_runner.py."""

import http.server
import io
import multiprocessing
import os
import threading

import case_runner
import torch
from detectron2.checkpoint import DetectionCheckpointer

RANKS = 4


def model_of(value):
    model = torch.nn.Linear(64, 64, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


class Weights(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.downloads += 1
        body = io.BytesIO()
        torch.save({"model": model_of(7).state_dict()}, body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.getvalue())


def rank(url, together):
    model = model_of(0)
    together.wait()
    DetectionCheckpointer(model).resume_or_load(url, resume=False)
    assert model.weight.eq(7).all()


def fetch(here):
    os.environ.update(FVCORE_CACHE=here, no_proxy="127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Weights) as server:
        server.downloads = 0
        arguments = f"http://127.0.0.1:{server.server_port}/zoo/weights.pth", multiprocessing.Barrier(RANKS)
        ranks = [multiprocessing.Process(target=rank, args=arguments) for _ in range(RANKS)]
        for process in ranks:
            process.start()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for process in ranks:
            process.join()
        server.shutdown()
    assert ([process.exitcode for process in ranks], server.downloads) == ([0] * RANKS, 1)


def check_fetch(here):
    assert torch.load(f"{here}/zoo/weights.pth")["model"]["weight"].eq(7).all()


def resume(here):
    for value in (1, 2):
        DetectionCheckpointer(model_of(value), here).save("model")


def check_resume(here):
    model = model_of(0)
    DetectionCheckpointer(model, here).resume_or_load("", resume=True)
    assert model.weight.eq(2).all()


if __name__ == "__main__":
    torch.set_num_threads(1)
    case_runner.main(globals())
