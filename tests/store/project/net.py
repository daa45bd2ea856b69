from torch import nn


class Net(nn.Module):
    def __init__(self, features, outputs, width: int = 4):
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, outputs)

    def forward(self, x):
        return self.last(self.first(x).tanh())
