"""The default criteria and the phases of each built-in task name scores that the task gives."""

import pytest

import fasticl
from fasticl.settings import catalog
from fasticl.settings.schema import Schema, named_scores
from fasticl.tasks.evaluation import placeholder_predictor
from tests.helpers import tiny, train


def train_guidance(path):
    return train(tiny("hcg", "gru", train_classes=[2, 4], steps=2), path, "reference", along="train_classes")


@pytest.mark.parametrize("task", catalog.TASKS)
def test_default_criteria_and_phases_name_scores_that_the_task_gives(task):
    cell = tiny(task).cells[0]
    schema, results = Schema.of(cell.task), cell.task.evaluate(placeholder_predictor(cell.layout, 2), cell.layout)
    scores = named_scores(results.tables["results"], schema.form.key) | results.scores

    named = {score for score, _ in schema.form.criteria} | set(schema.phase_scores)
    assert named
    assert named <= scores.keys()


def test_the_guidance_task_has_a_boundary_without_a_criterion_option(tmp_path):
    assert train_guidance(tmp_path).boundary()["criterion"].tolist() == ["id-class_error"]


def test_a_folder_whose_stored_criterion_names_no_score_opens_and_is_fixed_by_retraining(tmp_path):
    """Earlier releases stored the criterion of `hcg` as `id_error`."""
    expected = train_guidance(tmp_path).results()
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace("id-class_error", "id_error"))

    assert fasticl.Run(tmp_path).results().equals(expected)
    assert fasticl.Run(tmp_path).boundary().empty
    assert train_guidance(tmp_path).boundary()["criterion"].tolist() == ["id-class_error"]
