"""Replay a batch's forward and backward pass as a CUDA graph, with one launch for all kernels."""

import logging
import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from headwise.encoder.batches import Batch, unpad_ids
from headwise.model.parser_model import ParserModel
from headwise.system.errors import summarize_error

logger = logging.getLogger(__name__)

Step = Callable[[Batch], Tensor]  # adds to the gradients, and returns the detached loss
MAX_GRAPHS = 64  # batches of further shapes run eagerly
TOLERANCE = 0.02  # of the gradients' norm; in 16 bits, the order of additions matters


class StepGraph:
    """The graph for one shape. It always reads the tensors of the batch that it was captured on."""

    def __init__(self, step: Step, batch: Batch, parser: ParserModel, pool: object) -> None:
        backend = torch.get_device_module(parser.device)
        self.batch = batch
        self.graph = backend.CUDAGraph()
        self.features = {}
        with ExitStack() as stack:
            for store in parser.feature_stores:
                shape = (batch.x.numel(), store.pretrained.hidden_size)
                self.features[store] = batch.x.new_zeros(shape, dtype=store.dtype)
                stack.enter_context(store.substitute_features(self.features[store]))
            with backend.graph(self.graph, pool, backend.current_stream(), "thread_local"):
                self.loss = step(batch)

    def replay_step(self, batch: Batch) -> Tensor:
        sequences = unpad_ids(batch.x, batch.attention_mask)
        for store, buffer in self.features.items():
            features = store.get_features(sequences, buffer.device)
            buffer[: len(features)] = features
        for captured, value in zip(self.batch, batch, strict=True):
            if isinstance(captured, Tensor) and isinstance(value, Tensor):
                captured.copy_(value)
        self.graph.replay()
        return self.loss.clone()


class StepGraphs:
    """A graph per batch shape. If a replay cannot stand in for the step, all steps run eagerly."""

    def __init__(self, parser: ParserModel, is_requested: bool) -> None:
        self.parser = parser
        self.backend = torch.get_device_module(parser.device)
        self.is_enabled = is_requested and hasattr(self.backend, "CUDAGraph")
        self.stream = self.backend.Stream() if self.is_enabled else None
        self.pool = self.backend.graph_pool_handle() if self.is_enabled else None
        self.graphs: dict[torch.Size, StepGraph] = {}
        self.batch_counts: Counter[torch.Size] = Counter()
        self.gradients: dict[nn.Parameter, Tensor] = {}  # the tensors that every graph adds to

    def wrap_step(self, step: Step) -> Step:
        """Return a function with the effect of `step`."""
        return partial(self._run_on_stream, step) if self.is_enabled else step

    def _run_on_stream(self, step: Step, batch: Batch) -> Tensor:
        """Capturing needs a stream other than the default, with an eager step on it first."""
        assert self.stream is not None
        main_stream = self.backend.current_stream()
        self.stream.wait_stream(main_stream)
        with self.backend.stream(self.stream):
            loss = self._run_step(step, batch)
        main_stream.wait_stream(self.stream)
        return loss

    def _run_step(self, step: Step, batch: Batch) -> Tensor:
        if not self.is_enabled:
            return step(batch)
        self._attach_gradients()
        shape = batch.x.shape
        count = self.batch_counts[shape]
        self.batch_counts[shape] += 1
        if count == 0:
            return self._run_trial(step, batch)
        if shape not in self.graphs and not self._capture_graph(step, batch):
            return step(batch)
        if count.bit_count() == 1:  # at each power of 2, since Python state may change later
            return self._verify_replay(step, batch)
        return self.graphs[shape].replay_step(batch)

    def _attach_gradients(self) -> None:
        """`zero_grad` removes the tensors, but a graph needs them at the same address."""
        for parameter, gradient in self.gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient.zero_()

    def _run_trial(self, step: Step, batch: Batch) -> Tensor:
        """Run the step eagerly, and detect what a graph cannot repeat."""
        random_state = _get_host_random_state()
        previous_mode = self.backend.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught, ExitStack() as stack:
            stack.callback(self.backend.set_sync_debug_mode, previous_mode)
            self.backend.set_sync_debug_mode("warn")
            loss = step(batch)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._disable_graphs("its step waits for the GPU, as .item() and .cpu() do")
        elif _get_host_random_state() != random_state:
            self._disable_graphs("its step draws random numbers on the CPU")
        self.gradients = {p: p.grad for p in self.parser.parameters() if p.grad is not None}
        return loss

    def _capture_graph(self, step: Step, batch: Batch) -> bool:
        """Return whether the batch's shape now has a graph."""
        if len(self.graphs) >= MAX_GRAPHS:
            return False
        try:
            self.graphs[batch.x.shape] = StepGraph(step, batch, self.parser, self.pool)
        except RuntimeError as error:
            self._disable_graphs(f"capturing failed: {summarize_error(error)}")
        return self.is_enabled

    def _verify_replay(self, step: Step, batch: Batch) -> Tensor:
        """Replay, undo that, and run eagerly with the same dropout masks. The eager step counts."""
        gradients = list(self.gradients.values())
        initial_gradients = [gradient.clone() for gradient in gradients]
        random_state = self.backend.get_rng_state()
        self.graphs[batch.x.shape].replay_step(batch)
        replayed = torch.cat([gradient.flatten() for gradient in gradients])

        for gradient, initial in zip(gradients, initial_gradients, strict=True):
            gradient.copy_(initial)
        self.backend.set_rng_state(random_state)
        loss = step(batch)
        expected = torch.cat([gradient.flatten() for gradient in gradients])
        is_close = (replayed - expected).norm() <= TOLERANCE * expected.norm()
        if not is_close and expected.isfinite().all():  # fp16 overflows by design
            self._disable_graphs("a replay differs from its eager step")
        return loss

    def _disable_graphs(self, reason: str) -> None:
        name = type(self.parser.scorer).__name__
        logger.warning(f"Note: {name} runs without cuda_graphs, because {reason}.")
        self.is_enabled = False
        self.graphs.clear()


def _get_host_random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
