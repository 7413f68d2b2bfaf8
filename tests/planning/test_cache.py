import errno
import json
import shutil
import time
import warnings
from pathlib import Path

import pytest

import pycublaslt as lt
from pycublaslt import binding
from pycublaslt.planning import cache, keys
from pycublaslt.problem.rows import row_bucket
from pycublaslt.runtime.devices import Device
from tests.support.oracle import Expected, random
from tests.support.processes import output_of, python, start

SAMPLES = Path(__file__).parents[1] / "data/cache-v1"


def plan(device="cpu", tune="cached", rows=32, **keywords):
    a, b = lt.Spec((rows, 64), "bf16", device=device), lt.Spec((48, 64), "bf16", device=device).T
    return lt.plan_matmul(a, b, tune=tune, **keywords)


def entries(folder):
    return sorted(folder.glob("plans/*.json"))


def test_the_modes(backend, cache_dir):
    device = backend.device
    assert plan(device, "auto").source == "heuristic"
    with pytest.raises(lt.CacheMissError):
        plan(device, "cached")
    assert not entries(cache_dir)
    rule, measured = plan(device, "heuristic"), plan(device, "measure")
    assert (measured.source, len(entries(cache_dir))) == ("measured", 1)
    assert " us at 32 rows" in measured.describe()
    lt.clear_memory_cache()
    for tune in ("auto", "cached", "measure"):
        assert (plan(device, tune).source, plan(device, tune).choice) == ("cache", measured.choice)
    assert (plan(device, "heuristic").source, plan(device, "heuristic").choice) == ("heuristic", rule.choice)
    assert rule.choice == rule.candidates()[0]


def test_an_exhaustive_search_replaces_a_plain_one_and_not_the_reverse(backend, cache_dir, monkeypatch):
    monkeypatch.setattr("pycublaslt.planning.tuning.tuner.SEARCH_SECONDS", 0.3)
    sources = [plan(backend.device, tune).source for tune in ("measure", "exhaustive", "exhaustive", "measure")]
    assert sources == ["measured", "measured", "cache", "cache"]


def test_a_second_process_finds_the_choice_and_writes_nothing(backend, cache_dir):
    choice = plan(backend.device, "measure").choice
    before = {path: path.stat().st_mtime_ns for path in cache_dir.rglob("*")}
    code = f"""
import json, tests, pycublaslt as lt
a, b = (lt.Spec((rows, 64), "bf16", device="{backend.device}") for rows in (32, 48))
plan = lt.plan_matmul(a, b.T, tune="measure")
print(json.dumps([plan.source, plan.choice]))"""
    assert json.loads(python("-c", code)) == ["cache", choice]
    assert before == {path: path.stat().st_mtime_ns for path in cache_dir.rglob("*")}


def test_what_changes_the_problem_changes_the_key(backend, cache_dir):
    a, w, bias = random((32, 64), "bf16"), random((48, 64), "bf16"), random((48,), "bf16")
    base = backend.put_all({"a": a, "b": w.T, "bias": bias})
    lt.plan_matmul(**base, tune="measure")
    for change in (
        {"a": backend.put(random((32, 72), "bf16")[:, :64])},
        {"a": backend.put(a, misalign=4)},
        {"b": backend.put(w.T.copy())},
        {"bias": backend.put(random((48,), "fp32"))},
        {"bias": backend.put(bias, misalign=2)},
        {"bias": None},
        {"activation": "relu"},
        {"precision": "fp16"},
        {"out_dtype": "fp32"},
        {"workspace_limit": 1 << 20},
    ):
        assert lt.plan_matmul(**base | change).source == "heuristic", change
    assert lt.plan_matmul(**base, alpha=2.0).source == "cache"


def test_row_counts_share_a_bucket(backend, cache_dir):
    choice = plan(backend.device, "measure", rows=256).choice
    assert [plan(backend.device, "auto", rows).source for rows in (128, 129, 200, 257)] == [
        *("heuristic", "cache", "cache", "heuristic")
    ]
    between, a, b = plan(backend.device, rows=131), random((131, 64), "bf16"), random((48, 64), "bf16").T
    assert between.choice == choice
    Expected(a, b).check(backend.get(between.execute(backend.put(a), backend.put(b))))
    assert [row_bucket(rows) for rows in (0, 1, 2, 16, 17, 128, 129, 4097)] == [0, 1, 16, 16, 32, 128, 256, 8192]


def test_a_one_shot_call_notices_later_tuning(cache_dir, caplog):
    caplog.set_level("INFO", "pycublaslt")

    a = random((8, 8))
    lt.matmul(a, a)
    lt.plan_matmul(a, a, tune="measure")
    lt.matmul(a, a)
    assert [message.split()[-1] for message in caplog.messages] == ["(heuristic)", "(measured)", "(cache)"]


def resealed(document):
    document.pop("checksum")
    return json.dumps(document | {"checksum": cache._digest(document)}).encode()


DAMAGE = {
    "empty": lambda text: b"",
    "truncated": lambda text: text[: len(text) // 2],
    "edited": lambda text: text.replace(b'"rows": 32', b'"rows": 31'),
    "not text": lambda text: b"\xff\xfe\x00" * 50,
    "another kind of JSON": lambda text: b"[1, 2]",
    "deeply nested": lambda text: b"[" * 50_000,
    "of another problem": lambda text: resealed(
        json.loads(text.replace(b'"activation": null', b'"activation": "relu"'))
    ),
    "a malformed choice": lambda text: resealed(json.loads(text) | {"choice": {"route": 1}}),
    "a choice that cannot run": lambda text: resealed(
        json.loads(text) | {"choice": json.loads(text)["choice"] | {"settings": {"id": 9999}}}
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(backend, cache_dir, damage):
    plan(backend.device, "measure")
    (path,) = entries(cache_dir)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    lt.clear_memory_cache()
    assert [plan(backend.device, tune).source for tune in ("auto", "measure")] == ["heuristic", "measured"]
    lt.clear_memory_cache()
    assert plan(backend.device).source == "cache"


def test_an_entry_survives_an_editor(cache_dir):
    plan(tune="measure")
    (path,) = entries(cache_dir)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    lt.clear_memory_cache()
    assert plan().source == "cache"


def test_a_newer_entry_is_a_miss_and_is_left_alone(cache_dir):
    plan(tune="measure")
    (path,) = entries(cache_dir)
    newer = resealed(json.loads(path.read_bytes()) | {"format": cache.FORMAT + 1})
    path.write_bytes(newer)
    lt.clear_memory_cache()
    assert plan(tune="measure").source == "measured"
    assert path.read_bytes() == newer


def test_entries_of_format_1_still_open(cache_dir):
    shutil.copytree(SAMPLES, cache_dir)
    assert plan(activation="gelu", bias=lt.Spec((48,), "fp32", device="cpu")).source == "cache"


@pytest.mark.parametrize("fault", ["no folder", "full disk"])
def test_an_unwritable_folder_is_one_warning(cache_dir, monkeypatch, fault):
    def write_half(path, content):
        path.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "no folder":
        cache_dir.write_text("a file is in the way")
    else:
        monkeypatch.setattr(Path, "write_bytes", write_half)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [plan(tune="measure", rows=rows).source for rows in (1, 32, 32)] == ["measured", "measured", "cache"]
    assert ["PYCUBLASLT_CACHE_DIR" in str(warning.message) for warning in caught] == [True]
    assert not [path for path in cache_dir.rglob("*") if path.is_file()]


def test_sixteen_writers_some_of_them_killed(cache_dir):
    code = """
import itertools, sys, pycublaslt as lt
for n in itertools.islice(itertools.cycle(range(1, 41)), int(sys.argv[1])):
    lt.plan_matmul(lt.Spec((2, 2), "fp32", device="cpu"), lt.Spec((2, n), "fp32", device="cpu"), tune="measure")
    if sys.argv[1] != "40":
        lt.planning.cache._parse = lambda *arguments: None  # so that it rewrites entries without end
        lt.clear_memory_cache()"""
    doomed, workers = [start("-c", code, 10**6) for _ in range(6)], [start("-c", code, 40) for _ in range(10)]
    try:
        for worker, victim in zip(workers, doomed * 2):  # so that the others are still at work
            output_of(worker)
            victim.kill()
        time.sleep(0.1)
    finally:
        for process in doomed:
            process.kill()
            process.communicate()
    for n in range(1, 41):
        specs = lt.Spec((2, 2), "fp32", device="cpu"), lt.Spec((2, n), "fp32", device="cpu")
        assert lt.plan_matmul(*specs, tune="cached").source == "cache"
    assert len(entries(cache_dir)) == 40


def test_the_key_of_a_gpu_problem_stays_as_format_1_has_it(monkeypatch):
    pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
    for name in keys._ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    problem = plan(tune="heuristic", rows=200)._problem._replace(device=Device(3, "NVIDIA H100", (9, 0), 132))
    assert keys.key_for(problem) == {
        "device": ["NVIDIA H100", 9, 0, 132],
        "sizes": [256, 48, 64],
        "precision": "default",
        "activation": None,
        "workspace_limit": 32 << 20,
        "operands": {"a": ["bf16", 16, 128, 2], "b": ["bf16", 16, 2, 128], "out": ["bf16", 16, 96, 2]},
        "cublaslt": binding.version(),
        "environment": {},
    }
