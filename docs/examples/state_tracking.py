"""State tracking: compose a sequence of permutations of three objects, with or without a scratchpad."""

import itertools

import torch

import fasticl

GROUP = list(itertools.permutations(range(3)))
PRODUCT = torch.tensor([[GROUP.index(tuple(a[i] for i in b)) for b in GROUP] for a in GROUP])


class StateTracking(fasticl.Task):
    length: int = 8  # the number of permutations
    scratchpad: bool = False  # whether the model writes each state down, and reads it back
    generate = True

    def sample(self, rng):
        moves = rng.integers(6, self.length)
        states = torch.stack(list(itertools.accumulate(moves.T, lambda state, move: PRODUCT[state, move])), 1)
        states = 6 + states  # the tokens 0 to 5 are moves, and 6 to 11 are states
        if self.scratchpad:
            tokens = torch.stack([moves, states], 2).flatten(1)[:, :-1]
            return fasticl.Prompts(tokens, states, read=slice(0, None, 2), vocabulary=12)
        # Without a scratchpad, every state is still a target in training. A test asks only for the last one.
        mask = torch.ones(states.shape) if rng.training else (torch.arange(self.length) == self.length - 1)
        return fasticl.Prompts(moves, states, mask=mask.expand(states.shape), vocabulary=12)
