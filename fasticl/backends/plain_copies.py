"""Gives an evaluation plain PyTorch copies of a stack's models, for what the stack itself cannot do.

A stack's kernels take prompts of one shape, and hide their intermediate values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fasticl.backends.plain import PlainStack
from fasticl.backends.stack import Stack
from fasticl.grid.condition_warnings import why_cannot_take
from fasticl.interception.devices import follow_parameters
from fasticl.tasks.evaluation import Predict, Predictor
from fasticl.tasks.prompts import Layout


def with_copies(predictor: Predictor, stack: Stack, indices: Sequence[int], stacked: bool) -> Predictor:
    """Return the predictor of these models, extended to other layouts and with the first one's module.

    With `stacked`, its tensors have a model axis. Otherwise there is one model.
    """

    def for_layout(layout: Layout) -> Predict | str:
        if reason := why_cannot_take(stack.cells[indices[0]], layout):
            return reason
        copies = [PlainStack.from_stack(stack, index) for index in indices]
        for copy in copies:
            copy.layout, copy.between_pieces, copy.ablated = layout, stack.between_pieces, getattr(stack, "ablated", ())
        predicts = [copy.predictor(0, predictor.prompts).predict for copy in copies]

        def predict_each(inputs: Tensor) -> Tensor:
            return torch.stack([predict(rows) for predict, rows in zip(predicts, inputs)])

        return predict_each if stacked else predicts[0]

    def module() -> nn.Module:
        return follow_parameters(PlainStack.from_stack(stack, indices[0], "cpu").stored_module().eval())

    return predictor._replace(for_layout=for_layout, module=module)
