"""Makes `python -m tensorweld` the same as the `tensorweld` command."""

from tensorweld.cli.main import main

main()
