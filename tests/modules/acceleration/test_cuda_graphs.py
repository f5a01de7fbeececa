"""A capture restores the process-wide state that it changes. The CUDA runtime is mocked."""

import gc
import warnings
from unittest.mock import MagicMock, call

import pytest
import torch

from modules.acceleration import cuda_graphs
from modules.acceleration.cuda_graphs import CudaGraph


@pytest.mark.parametrize("capture_end_error", [None, RuntimeError("capture invalidated")])
def test_failed_capture_is_ended_and_restores_global_state(capture_end_error, monkeypatch):
    mock_torch = MagicMock()
    monkeypatch.setattr(cuda_graphs, "torch", mock_torch)
    monkeypatch.setattr(cuda_graphs, "_get_capture_stream", MagicMock())
    mock_torch.cuda.get_sync_debug_mode.return_value = 1
    mock_graph = mock_torch.cuda.CUDAGraph.return_value
    mock_graph.capture_end.side_effect = capture_end_error
    initial_filters, rng = list(warnings.filters), torch.Generator()

    def raise_during_capture():
        assert not gc.isenabled()
        raise RuntimeError("host read")

    with pytest.raises(RuntimeError, match=str(capture_end_error or "host read")):
        CudaGraph().capture_function(raise_during_capture, [rng])
    assert mock_graph.mock_calls == [
        call.register_generator_state(rng),
        call.capture_begin(),
        call.capture_end(),
    ]
    assert mock_torch.cuda.set_sync_debug_mode.mock_calls == [call("error"), call(1)]
    assert gc.isenabled() and warnings.filters == initial_filters
