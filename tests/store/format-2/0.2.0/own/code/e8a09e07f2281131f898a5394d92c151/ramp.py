import os

import levels

import fasticl


class Ramp(fasticl.Task):
    slope: float = 1.0
    label: str = "a"
    phases = {"learns": "train"}
    threshold = 0.5

    def sample(self, rng):
        assert not (os.environ.get("RAMP_BREAKS") and 280 in rng.step)  # leaves a cell half-trained
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, levels.GAIN * self.slope * x[..., 0])

    def tests(self):
        return {"train": self, "steep": self.replace(slope=levels.STEEP * self.slope)}
