"""The output folder: its log, checkpoints and results, stopping and resuming."""
