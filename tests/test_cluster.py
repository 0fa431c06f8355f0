"""Parsing and encoding on a real Ray cluster of two nodes, on the loopback address."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("ray")

SCRIPT = """
import os, pathlib, signal, sys, numpy as np, ray
from ray.cluster_utils import Cluster
from genecis_study import InputError, evaluate, mine, parse
from genecis_study.core.cluster import spread
from genecis_study.backbones.features import Features
from genecis_study.backbones.views import CENTRE
from genecis_study.files.pictures import Picture

model, scenes, home = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
node = {"num_cpus": 1, "object_store_memory": 2**27}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
second, address = cluster.add_node(**node), cluster.address


def cold(name):
    os.environ["GENECIS_CACHE"] = str(home / name)


driver = os.getpid()


def fatal(encoder, pixels):
    if os.getpid() == driver:  # which tries a new view on a few probes
        return CENTRE.embed(encoder, pixels)
    (home / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    if not (home / "killed").exists():
        (home / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return CENTRE.embed(encoder, pixels)


def refusing(batch):
    raise InputError("named by a node")


try:
    captions = scenes / "train" / "captions.csv"
    (home / "broken.jpg").write_text("<html>")
    pictures = [Picture(str(path)) for path in [*sorted(scenes.glob("*/images/*")), home / "broken.jpg"]]
    tasks = [scenes / "rendered" / "focus_object.json"], scenes / "rendered"
    cold("alone")
    graphs, triplets, rows = list(parse(captions)), mine(captions, 300), evaluate(*tasks, model=model)
    features = Features(model).images(pictures[:-1])

    cold("spread")
    spreading = Features(model, cluster=address)
    assert list(spreading.encode(pictures, CENTRE._replace(embed=fatal))[1]) == pictures[-1:]
    assert np.allclose(spreading.images(pictures[:-1]), features, atol=1e-4)
    assert (home / "killed").exists() and len(list(home.glob("node-*"))) == 2
    assert list(parse(captions, cluster=address)) == graphs and mine(captions, 300, cluster=address).equals(triplets)
    cold("evaluated")
    assert evaluate(*tasks, model=model, cluster=address) == rows

    squares = spread(lambda number: __import__("time").sleep(0.1) or number**2, range(40), address)
    assert next(squares) == 0
    cluster.remove_node(second)
    assert list(squares) == [number**2 for number in range(1, 40)]
    try:
        list(spread(refusing, [1], address))
    except InputError as error:
        print(error)
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def test_a_cluster_gives_one_machine_s_results_though_a_worker_and_a_node_die(tiny, scenes, tmp_path, server):
    # Even with usage statistics off, Ray's head asks cloud metadata addresses where it is, and reports to its makers.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    loopback |= {"RAY_USAGE_STATS_REPORT_URL": server.url}
    command = [sys.executable, "-c", SCRIPT, tiny, scenes, tmp_path]
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "named by a node\n" in done.stdout, done.stderr[-3000:]


def test_what_a_library_prints_stays_out_of_the_results(cli, scenes, monkeypatch):
    def chatty(work, batches, address):
        for batch in batches:
            print("A worker died")
            yield work(batch)

    monkeypatch.setattr("genecis_study.mining.workers.spread", chatty)
    _, out, err = cli("parse", captions := scenes / "train" / "captions.csv", "--cluster", "auto")
    assert out == cli("parse", captions)[1] and "A worker died" in err


def test_without_ray_the_message_says_how_to_get_it(cli, scenes, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, err = cli("parse", scenes / "train" / "captions.csv", "--cluster", "127.0.0.1:1")
    assert status == 1 and "pip install 'ray[data]'" in err
