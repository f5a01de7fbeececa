"""The private PyTorch APIs that ``modules.acceleration`` uses, none of which has a public replacement."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from modules.acceleration.kernels import KernelSettings, use_kernels
from modules.acceleration.state import MODULE_CONTAINERS


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **kwargs or {})


class Pair(NamedTuple):
    tensor: Tensor
    flag: bool


def test_pytree_traverses_dicts_and_named_tuples():
    tensor = torch.ones(())
    tree = {"pair": Pair(tensor, True)}
    leaves, tree_spec = tree_flatten(tree)
    assert isinstance(tree_spec, TreeSpec)
    assert leaves == tree_leaves(tree) == [tensor, True]
    assert tree_unflatten(leaves, tree_spec)["pair"].tensor is tensor
    assert tree_map_only(Tensor, Tensor.neg, tree) == {"pair": Pair(-tensor, True)}


def test_dispatch_mode_observes_item_unless_modes_are_disabled():
    tensor = torch.ones(())
    with OperatorRecorder() as recorder:
        tensor.item()
        with _disable_current_modes():
            tensor.neg()
    assert recorder.operators == [torch.ops.aten._local_scalar_dense.default]


def test_operator_schema_identifies_mutated_arguments():
    schema = torch.ops.aten.add_.Tensor._schema
    assert schema.is_mutable and not torch.ops.aten.add.Tensor._schema.is_mutable
    assert [argument.name for argument in schema.arguments if argument.is_write] == ["self"]


def test_module_stores_its_contents_in_the_expected_dicts():
    attributes = vars(nn.Module())
    assert all(isinstance(attributes[name], dict) for name in MODULE_CONTAINERS)


def test_trace_autograd_ops_compiles_a_gradient_into_the_graph():
    @torch.compile(backend="eager", fullgraph=True)
    def compute_gradient(x):
        return torch.autograd.grad(x.square().sum(), x)[0]

    with use_kernels(KernelSettings(compile=True)):
        assert compute_gradient(torch.ones(2, requires_grad=True)).tolist() == [2, 2]


@pytest.mark.skipif(torch.version.cuda is None, reason="requires a CUDA build of PyTorch")
def test_cublas_workspace_clearing_exists():
    assert callable(torch._C._cuda_clearCublasWorkspaces)
