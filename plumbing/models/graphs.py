"""--compile on a GPU: record the kernels that decode one token, and replay them in one launch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from common import Transformer

_side_stream = cache(lambda: torch.cuda.Stream())  # only one, since cuBLAS keeps memory for each


class Graphed(Transformer):
    def for_sampling(self) -> Any:
        sampler = super().for_sampling()
        return Replayer(sampler) if has_graphs(self.device) else sampler


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Replayer:
    """Stands in for a model during one `common.generate`. Its graph is freed when that returns."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.logits = model.logits
        self.layout: tuple = ()  # the shapes and addresses that the graph is for
        self.graph: Any = None
        self.states: Any = None

    def __call__(self, ids: Tensor, at: Tensor, attend: Any) -> Tensor:
        kv = attend.__self__  # the KVCache
        if attend != kv.decode:
            return self.model(ids, at, attend)

        addresses = [tensor.data_ptr() for tensor in (kv.column, kv.visible, *kv.layers)]
        layout = (ids.shape, kv.width, addresses)
        if layout != self.layout:
            self.layout = layout
            self.graph = self.states = None  # so that two graphs never hold memory at once
            self.ids, self.at = ids.clone(), at.clone()
            self.graph, self.states = _capture(lambda: self.model(self.ids, self.at, attend))
        self.ids.copy_(ids)
        self.at.copy_(at)
        self.graph.replay()
        return self.states  # which the next replay overwrites


def _capture(step: Callable[[], Tensor]) -> tuple[Any, Any]:
    """A graph of `step`, and the tensor that a replay fills. Capturing computes nothing."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        step()  # libraries must warm up first. A replay writes the same to the cache's column.
    graph = torch.cuda.CUDAGraph()
    # By default, the calls of other threads, such as NCCL's, would spoil the capture.
    with torch.cuda.graph(graph, stream=_side_stream(), capture_error_mode="thread_local"):
        return graph, step()
