"""How the columns of the `hcg` task are shown and searched, and the charts that this task draws."""

from fasticl.tasks.base_columns import Column, TaskChart

TASK = "hcg"

COLUMNS = {"train_classes": Column(scale="log"), "size": Column("class size")}

CHARTS = (
    TaskChart("identification", "step", dashed=("bayes",), panels=("test",), log_y=False),
    TaskChart("labels", "position", "labels", dashed=("bayes",), panels=("test",), last_step_only=True, log_y=False),
)

# The settings in which training may differ from the paper's: the paper's value, and how a verdict reports any other.
DEPARTURES = {"queries": ("1", "{} queries to a prefix"), "prefix_weight": ("1", "a prefix's tokens have weight {}")}
