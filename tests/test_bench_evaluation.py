"""Checks that the benchmark of `fasticl eval` runs. Nothing here is timed."""

import pytest

from bench import evaluation


@pytest.mark.slow
def test_training_and_evaluation_are_timed_as_commands(capsys):
    evaluation.main(1, grid="--phi 60,120 --n 4 --steps 5 --preset laptop", eval_options=["--delta", "175"])
    output = capsys.readouterr().out
    assert "| `fasticl eval --delta 175` | 1 |" in output and "of training's time" in output
