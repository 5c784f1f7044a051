# SPDX-License-Identifier: Apache-2.0
"""Run the scheduler's side of vLLM's own connectors, with workers that move a Device's blocks.

A transfer lands as early or as late as a real one could, so a block that is reused too soon, or
cached before it has arrived, gives wrong KV.
"""

import random
from dataclasses import dataclass

import reference  # noqa: F401  This sets vLLM's environment, so it must be imported first.

# isort: split
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

import device
from engine import CheckedEngine, Engine


@dataclass
class Step:
    plan: object
    samples: set
    tokens: list | None = None


class ConnectedEngine(CheckedEngine):
    def __init__(self, case, scheduler_cls, connector, role, failure_rate=0, **extra):
        transfers = KVTransferConfig(
            kv_connector=connector,
            kv_role=role,
            kv_connector_extra_config=extra,
            kv_load_failure_policy="recompute",
        )
        super().__init__(case, scheduler_cls, kv_transfer_config=transfers)
        self.rng = random.Random(0)
        self.failure_rate = failure_rate
        self.report = self.new_report()
        self.due = []  # What transfers have yet to do, each with the step that ends it.

    def new_report(self):
        return KVConnectorOutput(finished_sending=set(), finished_recving=set())

    def load(self, request_id, blocks, contents, done=lambda: None):
        """Load asynchronously. It may fail from some block on."""
        fails = self.rng.random() < self.failure_rate
        first_bad = self.rng.randrange(len(blocks)) if fails else len(blocks)
        contents[first_bad:] = device.JUNK
        is_early = self.rng.random() < 0.5
        self.device.blocks[blocks] = contents if is_early else device.JUNK

        def end():
            if not is_early:
                self.device.blocks[blocks] = contents
            self.counts["failed_loads"] += fails
            if fails and len(self.device.specs) == 1:
                self.report.invalid_block_ids.update(blocks[first_bad:])
            elif fails:
                self.report.failed_recving.add(request_id)
            self.report.finished_recving.add(request_id)
            done()

        self.due.append((self.counts["steps"] + len(self.in_flight) + self.rng.randrange(4), end))

    def launch(self, plan):
        self.start_transfers(plan.kv_connector_metadata)
        return Step(plan, super().launch(plan))

    def execute(self, step):
        if step.tokens is None:
            self.device.prepare(step.plan)
            unchecked = self.load_in_step(step.plan)
            step.tokens = self.device.run(step.plan, step.samples, unchecked)

    def load_in_step(self, plan):
        """Return the requests whose load has failed."""
        return ()

    def finish(self, plan, step):
        self.execute(step)
        now = self.counts["steps"] - len(self.in_flight)
        ending = [end for at, end in self.due if at <= now]
        self.due = [(at, end) for at, end in self.due if at > now]
        for end in ending:
            end()
        report, self.report = self.report, self.new_report()
        return Engine.finish(self, plan, step.tokens, report)

    @property
    def is_busy(self):
        return super().is_busy or bool(self.due)


class Offloading(ConnectedEngine):
    """vLLM's OffloadingConnector. With `in_step`, it loads within the step that reads."""

    def __init__(self, case, scheduler_cls, in_step=False, failure_rate=0, role="kv_both"):
        extra = {"cpu_bytes_to_use": 4096 * 1000, "sync_load_budget_bytes": in_step << 40}
        super().__init__(case, scheduler_cls, "OffloadingConnector", role, **extra)
        self.sync_failure_rate = failure_rate
        self.host = self.device.blocks[[0] * 1000].copy()
        self.stores = {}
        self.failed = set()

    def new_report(self):
        report = super().new_report()
        report.kv_connector_worker_meta = OffloadingWorkerMetadata()
        return report

    def complete(self, job_id):
        self.report.kv_connector_worker_meta.completed_jobs[job_id] = self.case.stages

    def store(self, job_id):
        if job := self.stores.pop(job_id, None):
            self.host[job.dst_spec.block_ids] = self.device.blocks[job.src_spec.block_ids]
            self.complete(job_id)

    def start_transfers(self, meta):
        self.stores.update(meta.store_jobs)
        for job_id in meta.jobs_to_flush & self.stores.keys():
            for _, step in self.in_flight:
                self.execute(step)
            self.store(job_id)
        for job_id in meta.store_jobs:
            at = self.counts["steps"] + len(self.in_flight) + self.rng.randrange(1, 4)
            self.due.append((at, lambda job_id=job_id: self.store(job_id)))
        for job_id, job in meta.load_jobs.items():
            if not job.sync:
                blocks, contents = (
                    job.dst_spec.block_ids.tolist(),
                    self.host[job.src_spec.block_ids],
                )
                self.load(job.req_id, blocks, contents, lambda job_id=job_id: self.complete(job_id))

    def load_in_step(self, plan):
        self.failed -= {new.req_id for new in plan.scheduled_new_reqs}
        self.failed -= plan.scheduled_cached_reqs.resumed_req_ids
        for job_id, job in plan.kv_connector_metadata.load_jobs.items():
            if job.sync:
                blocks = job.dst_spec.block_ids.tolist()
                self.device.blocks[blocks] = self.host[job.src_spec.block_ids]
                self.complete(job_id)
                if self.rng.random() < self.sync_failure_rate:
                    bad = self.rng.choice((blocks[0], blocks[-1]))
                    self.device.blocks[bad] = device.JUNK
                    self.report.invalid_block_ids.add(bad)
                    self.failed.add(job.req_id)
                    self.counts["failed_loads"] += 1
        return self.failed


class Prefiller(ConnectedEngine):
    """The side of vLLM's NixlConnector that computes prompts, and holds them for a peer."""

    def __init__(self, case, scheduler_cls):
        super().__init__(case, scheduler_cls, "NixlConnector", "kv_producer")

    def submit(self, number, tokens, *unused):
        super().submit(number, tokens, 1, extra={"kv_transfer_params": {"do_remote_decode": True}})
        self.answers.clear()  # The connector may cut the prompt short, and nobody reads the token.

    def start_transfers(self, meta):
        pass

    def close(self):
        self.outputs.clear()
        super().close()


class Decoder(ConnectedEngine):
    """The side of vLLM's NixlConnector that reads them. It drives its prefiller too."""

    def __init__(self, case, scheduler_cls, prefiller, failure_rate=0):
        super().__init__(case, scheduler_cls, "NixlConnector", "kv_consumer", failure_rate)
        self.prefiller = prefiller
        self.sent = {}

    def serve(self, requests):
        requests = enumerate(requests)
        while True:
            while len(self.prefiller.scheduler.requests) < 4 and (request := next(requests, None)):
                self.sent[str(request[0])] = request
                self.prefiller.submit(request[0], *request[1])
            if not (self.is_busy or self.prefiller.is_busy):
                return
            self.prefiller.step()
            for output in self.prefiller.outputs:
                number, request = self.sent.pop(output.request_id)
                self.submit(number, *request, {"kv_transfer_params": output.kv_transfer_params})
            self.prefiller.outputs.clear()
            if self.scheduler.requests and self.rng.random() < 0.02:
                self.abort(self.rng.choice(sorted(self.scheduler.requests)))
            self.step()

    def start_transfers(self, meta):
        for request_id, read in meta.reqs_to_recv.items():
            targets, sources = [], []
            for local, remote in zip(read.local_block_ids, read.remote.block_ids, strict=False):
                assert len(local) <= len(remote), (local, remote)
                targets += local
                sources += remote[len(remote) - len(local) :]

            def notify(name=read.remote.request_id):
                self.prefiller.report.finished_sending.add(name)

            if read.awaiting_kvs:
                self.load(request_id, targets, self.prefiller.device.blocks[sources], notify)
            else:
                notify()

    def close(self):
        self.prefiller.close()
        super().close()
