"""Every query of the dashboard, asked of a real Prometheus that scrapes a real run."""

import json
import math
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import pytest

import kvkeep
from benchmarks.envs import ROOT, free_port
from tests.engine import entry_files
from tests.engines.transformers.models import join, text, tiny

DASHBOARD = json.loads((ROOT / "dashboards/kvkeep.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus:
    def __init__(self, stack, folder, target):
        self.target, self._address = target, f"127.0.0.1:{free_port()}"
        job = {"job_name": "kvkeep", "static_configs": [{"targets": [target]}]}
        settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        program = ROOT / ".envs/prometheus/bin/prometheus"
        start(stack, program, f"--web.listen-address={self._address}", cwd=folder)

    def ask(self, endpoint, **parameters):
        url = f"http://{self._address}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        with DIRECT.open(url, timeout=30) as response:
            return json.load(response)["data"]

    def expand(self, query):
        """As Grafana would, for all models."""
        values = {"instance": self.target, "model": ".*", "__range": "5m", "__rate_interval": "5m"}
        return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)

    def query(self, query):
        series = self.ask("query", query=self.expand(query))["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]

    def await_scrape(self):
        now = time.time()
        for _ in range(600):
            with suppress(OSError):  # it is still starting
                if self.query(f"timestamp(up) > {now} and up == 1"):
                    return
            time.sleep(0.1)
        pytest.fail("Prometheus did not scrape")


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.terminate)


@contextmanager
def unwritable(store):
    """Puts files where the entries' folders belong, which stops root too."""
    shards = [store / f"kvkeep-v1/{shard:02x}" for shard in range(256)]
    for shard in shards:
        shutil.rmtree(shard, ignore_errors=True)
        shard.touch()
    yield
    for shard in shards:
        shard.unlink()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    home = tmp_path_factory.mktemp("dashboard")
    folder, port, model = home / "store", free_port(), tiny()
    with ExitStack() as stack:
        serve = ["stats", "--dir", folder, "--serve", str(port)]
        start(stack, sys.executable, "-m", "kvkeep", *serve)
        store = stack.enter_context(kvkeep.Store(folder, memory="256KiB", disk="1MiB"))
        kvkeep.attach(model, store)

        def generate(seed):
            prompt = join(*[text(32, seed)] * 8)  # it repeats, so prompt lookup has drafts
            model.generate(prompt, max_new_tokens=24, prompt_lookup_num_tokens=4, do_sample=False)
            store.flush()

        def serve_half(first):
            for seed in range(first, first + 8):
                generate(seed)
            generate(first + 7)  # from memory
            generate(first + 3)  # from disk
            for file in entry_files(folder):
                file.write_bytes(bytes(file.stat().st_size))
            generate(first + 4)  # a fault
            with unwritable(folder):
                generate(first + 50)  # a dropped save

        # A rate needs two samples, and exactly one half lies between the first and the last.
        serve_half(0)
        prometheus = Prometheus(stack, home, f"127.0.0.1:{port}")
        prometheus.await_scrape()
        serve_half(100)
        prometheus.await_scrape()
        yield prometheus


@pytest.mark.parametrize("name", QUERIES)
def test_every_query_has_data(prometheus, name):
    series = prometheus.query(QUERIES[name]["expr"])
    assert any(0 < value < math.inf for _, value in series), series
    in_legend = set(re.findall(r"{{(\w+)}}", QUERIES[name].get("legendFormat", "")))
    assert all(in_legend <= labels.keys() for labels, _ in series)


def test_every_variable_has_values(prometheus):
    found = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(
                r"label_values\((.+), (\w+)\)", variable["query"]
            ).groups()
            match = {"match[]": prometheus.expand(selector)}
            found[variable["name"]] = prometheus.ask(f"label/{label}/values", **match)
    assert found == {"instance": [prometheus.target], "model": ["unnamed"]}


def test_the_hit_rate_is_that_of_the_run(prometheus):
    # In each half, two of twelve prompts hit all but their last token.
    ((_, rate),) = prometheus.query(QUERIES["Hit rate by model A"]["expr"])
    assert rate == pytest.approx(2 * 255 / (12 * 256), rel=0.25)
    ((_, rate),) = prometheus.query("kvkeep_cache_hit_rate")
    assert rate == pytest.approx(2 * 255 / (12 * 256))
