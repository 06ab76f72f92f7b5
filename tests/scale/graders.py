"""Graders that tell a random model's responses apart. Grader processes import no torch."""


def checksum(response, row):
    return sum(response.text.encode()) % 5 / 4


def even(response, row):
    return sum(response.text.encode()) % 2 == 0


def as_the_row_says(response, row):
    return row.columns["verdict"]
