"""Converts an agent's ``forward`` to an ONNX graph with a dynamic batch size."""

import io
from contextlib import redirect_stderr, suppress

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

INPUT_NAME, OUTPUT_NAME, BATCH_AXIS_NAME = "observations", "actions", "batch"
OPSET_VERSION = 18
"""The oldest that PyTorch's exporter writes without a conversion, which the most runtimes support."""


def convert_module(module: nn.Module, observations: Tensor) -> onnx.ModelProto:
    """Trace ``module`` on ``observations``, a batch of at least two, and convert it.

    Python code such as ``len(observations)`` fixes the batch size of a trace. Such a module is traced on one
    observation instead, and the graph loops over the batch.
    """
    with redirect_stderr(io.StringIO()):  # a failed trace prints its partial graph
        program = None
        with suppress(Exception):  # an error that does not come from the batch size is raised again below
            dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(module, (observations[:2].clone(),), dynamic_shapes=dynamic_shapes)
        if program is not None:
            model = _convert_program(program, INPUT_NAME, OUTPUT_NAME)
        else:
            program = torch.export.export(module, (observations[:1].clone(),))
            model = _loop_over_batch(_convert_program(program, "observation", "action"))
    for value in *model.graph.input, *model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = BATCH_AXIS_NAME
    return model


def _convert_program(
    program: torch.export.ExportedProgram, input_name: str, output_name: str
) -> onnx.ModelProto:
    onnx_program = torch.onnx.export(
        program,
        input_names=[input_name],
        output_names=[output_name],
        opset_version=OPSET_VERSION,
        verbose=False,
    )
    assert onnx_program is not None
    model = onnx_program.model_proto
    # The exporter's annotations include stack traces with the paths of the user's source files.
    graph = model.graph
    for entry in graph, *graph.node, *graph.input, *graph.output, *graph.initializer:
        entry.ClearField("metadata_props")
    graph.ClearField("value_info")
    return model


def _loop_over_batch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Wrap the graph of ``model``, whose batch size is 1, in a Scan over the batch axis."""
    body = model.graph
    nodes = [
        helper.make_node("Constant", [], ["scan_axes"], value_ints=[1]),
        helper.make_node("Unsqueeze", [INPUT_NAME, "scan_axes"], ["scan_inputs"]),
        helper.make_node("Scan", ["scan_inputs"], ["scan_outputs"], body=body, num_scan_inputs=1),
        helper.make_node("Squeeze", ["scan_outputs", "scan_axes"], [OUTPUT_NAME]),
    ]
    inputs = [helper.make_value_info(INPUT_NAME, body.input[0].type)]
    outputs = [helper.make_value_info(OUTPUT_NAME, body.output[0].type)]
    model.graph.CopyFrom(helper.make_graph(nodes, "policy", inputs, outputs))
    return model
