from torch import nn


class Net(nn.Module):
    def __init__(self, features, outputs, width: int = 4):
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, outputs)

    def forward(self, x):
        return self.last(self.first(x).tanh())


class Normed(Net):
    def __init__(self, features, outputs, width: int = 4):
        super().__init__(features, outputs, width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.last(self.norm(self.first(x).mT).mT)
