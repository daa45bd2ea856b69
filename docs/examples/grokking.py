"""Grokking: learn addition modulo a prime from a part of its table."""

import random

import fasticl


class ModularAddition(fasticl.Task):
    modulus: int = 31
    fraction: float = 0.5  # the part of the table to train on

    def datasets(self):
        p = self.modulus
        table = [([a, b, p], (a + b) % p) for a in range(p) for b in range(p)]  # the token p stands for "="
        random.shuffle(table)  # fasticl has seeded Python's generator with the cell's seed
        split = round(self.fraction * len(table))
        return {"train": table[:split], "test": table[split:]}
