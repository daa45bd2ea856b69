"""What Ray jobs reserve, and how they are retried. Ray is mocked, so no test uses the memory that it speaks of."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fasticl
from fasticl.store.folder import Folder
from fasticl.training import ray_executor
from fasticl.training.progress import Progress
from fasticl.training.worker import WorkerConfig
from tests.helpers import tiny

errors = pytest.importorskip("ray.exceptions")
GB = 10**9


class Ray:
    """A mocked cluster. `outcome` is given each job's options, and returns the error that ends the job, or None."""

    exceptions = errors

    def __init__(self, nodes, outcome):
        self.resources, self.outcome = nodes, outcome
        self.jobs, self.at_once = [], 0

    def nodes(self):
        return [{"Alive": True, "Resources": resources} for resources in self.resources]

    def remote(self, **options):
        def with_options(**more):
            return SimpleNamespace(remote=partial(self.submit, options | more))

        return lambda function: SimpleNamespace(options=with_options)

    def submit(self, options, cells, config, threads):
        assert options["max_retries"] == 0, "Ray itself would retry a job that it kills for memory, without limit"
        assert len(self.jobs) < 100
        self.jobs.append(SimpleNamespace(**options, cells=cells, threads=threads))
        return len(self.jobs) - 1

    def wait(self, references, timeout):
        self.at_once = max(self.at_once, len(references))
        return references[:1], references[1:]

    def get(self, reference):
        if error := self.outcome(self.jobs[reference]):
            raise error

    def cancel(self, reference, force):
        self.jobs[reference].cancelled = True


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(nodes, outcome=lambda job: None, workers=None, **settings):
        ray, folder, cells = Ray(nodes, outcome), Folder(tmp_path), tiny(**settings).cells
        monkeypatch.setattr(ray_executor, "_cluster", lambda workers: nullcontext(ray))
        progress = Progress(folder, True, print)
        progress.begin(cells, {cell.id: 0 for cell in cells}, 0)
        ray_executor.train_on_ray(cells, WorkerConfig(folder), progress, workers)
        return ray

    return run


def test_no_more_jobs_run_at_once_than_fit_in_memory(run):
    assert run([{"CPU": 16, "memory": 64 * GB}], seeds=32).at_once == 16
    small = run([{"CPU": 16, "memory": 3 * GB}], seeds=32)
    assert small.at_once == 4
    assert run([{"CPU": 16, "memory": 64 * GB}], width=2048, layers=2).jobs[0].memory > 4 * small.jobs[0].memory


def test_a_job_never_reserves_more_than_a_node_has(run):
    assert [job.memory for job in run([{"CPU": 2, "memory": GB // 2}]).jobs] == [GB // 2]


def test_jobs_that_are_killed_for_memory_resume_with_more(run):
    def outcome(job):
        return errors.OutOfMemoryError("killed") if job.memory < 2 * GB else None

    jobs = run([{"CPU": 4, "memory": 16 * GB}], outcome, seeds=4).jobs
    assert sorted(cell["seed"] for job in jobs if not outcome(job) for cell in job.cells) == [0, 1, 2, 3]
    assert max(job.memory for job in jobs) == 4 * jobs[0].memory


def test_a_job_that_is_killed_with_a_node_to_itself_ends_the_run(run):
    with pytest.raises(fasticl.BackendError, match=r"lack of memory.* all 16\.0 GB.*Lower --width"):
        run([{"CPU": 4, "memory": 16 * GB}], lambda job: errors.OutOfMemoryError("killed"), seeds=4)


@pytest.mark.parametrize("error", [errors.WorkerCrashedError(), errors.NodeDiedError("The node died.")])
def test_a_lost_job_is_retried_ten_times(run, error):
    nodes, outcomes = [{"CPU": 1, "memory": 16 * GB}], [None, *[error] * 10]
    assert len(run(nodes, lambda job: outcomes.pop()).jobs) == 11
    with pytest.raises(fasticl.BackendError, match=r"lost its worker 11 times.*lower --workers"):
        run(nodes, lambda job: error)


def test_an_exception_in_a_job_is_not_retried(run):
    outcomes = [None, errors.RayTaskError("_work", "Traceback\nKeyError: 'x'", KeyError("x"))]
    with pytest.raises(fasticl.BackendError, match=r"A Ray job failed \(KeyError: 'x'\)"):
        run([{"CPU": 1, "memory": 16 * GB}], lambda job: outcomes.pop())


def test_gpu_workers_share_out_their_nodes_cores(run):
    nodes = [{"CPU": cpus, "GPU": gpus, "memory": 500 * GB} for cpus, gpus in [(2, 0), (64, 8), (48, 4)]]
    ray = run(nodes, seeds=12)
    assert ray.at_once == 12
    assert {(job.num_gpus, job.num_cpus, job.threads) for job in ray.jobs} == {(1, 8, 8)}


def test_a_private_cluster_with_gpus_has_every_core_however_few_its_workers(monkeypatch):
    started = {}
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr("ray.init", lambda address, **options: started.update(options))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(ray_executor, "cores", lambda: 32)
    with ray_executor._cluster(workers=1):
        assert started["num_cpus"] == 32


@pytest.mark.parametrize(("kind", "gpus"), [("M1", 0), ("M3-Max", 0), ("M60", 1), ("H100", 1)])
def test_apple_silicon_is_not_counted_as_a_gpu(run, kind, gpus):
    (job,) = run([{"CPU": 8, "GPU": 1, "memory": 16 * GB, f"accelerator_type:{kind}": 1}]).jobs
    assert job.num_gpus == gpus
