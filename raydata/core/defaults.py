"""Defaults that can be told from the same value, given on purpose."""


class Default(int):
    pass


TOP_K = Default(10)
