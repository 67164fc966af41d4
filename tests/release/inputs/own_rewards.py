"""Reward functions as a user would write them. They grade any text, and need no maths grader."""


def ones(completions, **_):
    return [text.count("1") - len(text) / 8 for text in completions]


def line_lengths(completions, **_):
    return [[len(line) / 4 for line in text.split("\n")] for text in completions]
