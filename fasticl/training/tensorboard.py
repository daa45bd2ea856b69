"""Writes training losses and evaluation results for TensorBoard."""

import re

import numpy as np
from numpy.typing import NDArray
from torch.utils.tensorboard import SummaryWriter

from fasticl.settings.setting import format_value
from fasticl.store.cellfile import Record
from fasticl.store.files import cannot_write
from fasticl.store.folder import Folder
from fasticl.tasks.base import Task

_POINTS = 500
_NOT_IN_A_FILE_NAME = re.compile(r'[/\\:*?"<>|]')


def log_curves(folder: Folder, name: str, task: Task, record: Record, losses: NDArray[np.float32], since: int) -> None:
    """Appends a cell's losses and evaluations after step `since` to its log, which is called `name`.

    Losses are averaged over windows, to give at most `_POINTS` points for the length of `losses`.
    """
    path = folder.path / "tensorboard" / _NOT_IN_A_FILE_NAME.sub("_", name)
    form, width = task.table_form, -(-len(losses) // _POINTS)
    try:
        with SummaryWriter(str(path), purge_step=since + 1, filename_suffix=f".{since}") as writer:
            for step in range(since - since % width + width, record.step + 1, width):
                writer.add_scalar("loss/train", losses[step - width : step].mean(), step)
            for evaluation in (evaluation for evaluation in record.tests if evaluation["step"] > since):
                results = evaluation["tables"]["results"]
                for key, value in zip(results[form.key], results[form.value]):
                    writer.add_scalar(f"{form.value}/{form.key}={format_value(key)}", value, evaluation["step"])
    except OSError as error:
        raise cannot_write(path, error) from error
