"""Evaluates a run folder's stored models: `fasticl eval`, with its conditions, probes, ablations and snapshots."""
