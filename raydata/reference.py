"""`python -m raydata.reference` prints the page of every config key."""

from raydata.cli.options_page import render

if __name__ == "__main__":
    print(render(), end="")
