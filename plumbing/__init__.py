"""Files and flags, for all eight scripts. Nothing here is needed to follow a paper.

A script and `common.py` hold all the maths of a training step. This package reads data, models and
flags, and writes results. Each file has one job, which its first line names.
"""
