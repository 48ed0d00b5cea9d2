"""`python -m headwise` is the `headwise` command."""

from headwise.cli.commands import main

main()
