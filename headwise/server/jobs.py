"""Run concurrent requests in shared batches."""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import SimpleQueue
from threading import Thread

from headwise.data.text import Passage
from headwise.parser import Parser
from headwise.segmenter.stream import add_sentence_ids, segment_passages
from headwise.trees.sentence import Sentence


@dataclass
class Job:
    """The input is either `passages` of raw text, or `sentences`."""

    passages: list[Passage] = field(default_factory=list)
    sentences: list[Sentence] = field(default_factory=list)
    language: str | None = None
    keep: frozenset[str] | None = None  # None if the sentences are not to be annotated
    # Its result is the sentences before annotation, and after.
    future: Future[tuple[list[Sentence], list[Sentence]]] = field(default_factory=Future)


class JobQueue:
    """One thread takes all the jobs that arrived while it was busy, and runs them together."""

    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.queue: SimpleQueue[Job] = SimpleQueue()
        Thread(target=self._run_forever, daemon=True).start()

    def submit_job(self, job: Job) -> Future[tuple[list[Sentence], list[Sentence]]]:
        self.queue.put(job)
        return job.future

    def _run_forever(self) -> None:
        while True:
            jobs = [self.queue.get()]
            while not self.queue.empty():
                jobs.append(self.queue.get())
            groups = defaultdict(list)
            for job in jobs:
                if job.future.set_running_or_notify_cancel():
                    groups[job.language, job.keep].append(job)
            for group in groups.values():
                self._complete_jobs(group)

    def _complete_jobs(self, jobs: list[Job]) -> None:
        try:
            results = self._run_jobs(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
            for job in jobs:  # so that only the invalid job fails
                self._complete_jobs([job])
            return
        for job, result in zip(jobs, results, strict=True):
            job.future.set_result(result)

    def _run_jobs(self, jobs: list[Job]) -> list[tuple[list[Sentence], list[Sentence]]]:
        """All `jobs` have the same `language` and `keep`."""
        language = jobs[0].language
        inputs = [list(job.sentences) for job in jobs]
        if any(job.passages for job in jobs):
            passages = [
                passage._replace(document_index=i)
                for i, job in enumerate(jobs)
                for passage in job.passages
            ]
            find_boundaries = partial(self.parser.find_boundaries, language=language)
            ids = [count(1) for _ in jobs]
            for passage, sentences in segment_passages(passages, find_boundaries, normalize=True):
                i = passage.document_index
                inputs[i] += add_sentence_ids(sentences, ids[i])
        if jobs[0].keep is None:
            return [(sentences, sentences) for sentences in inputs]

        all_sentences = [sentence for sentences in inputs for sentence in sentences]
        outputs = iter(self.parser.annotate_sentences(all_sentences, jobs[0].keep, language))
        return [(sentences, [next(outputs) for _ in sentences]) for sentences in inputs]
