"""`python -m mirrord.cli` is `mirrorctl`."""

from mirrord.cli.main import main

main()
