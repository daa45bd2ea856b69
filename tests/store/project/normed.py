from torch import nn


class Normed(nn.Module):
    def __init__(self, features, outputs, width: int = 4):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(features, width), nn.BatchNorm1d(width), nn.Linear(width, outputs)

    def forward(self, x):
        return self.last(self.norm(self.first(x).mT).mT)
