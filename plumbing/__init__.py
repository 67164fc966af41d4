"""Files in and files out, for every script. Nothing here is needed to follow a paper.

A script and `common.py` hold all the maths, and train by themselves. The script's last section adds
real checkpoints, data files and an output folder, through `Job` and `launch`. Imports only go down:

    job, command_line           what a script calls
    runs/                       the output folder: log, checkpoints, results, stopping, resuming
    data/, rewards/             rows of token ids from files; users' reward functions
    pretrained                  load and save a model
    models/                     its tokenizer, weights and adapters; devices and sharding
    flags, files, messages      checking a Config; writing safely; printing
    answers, any_model          each can be copied: the rule for maths; any `transformers` model
"""

from plumbing.command_line import launch
from plumbing.job import Job

__all__ = ["Job", "launch"]
