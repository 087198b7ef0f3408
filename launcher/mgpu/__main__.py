import sys

from mgpu.cli.main import main

if not sys.flags.safe_path:
    del sys.path[0]  # The working directory, which neither the `mgpu` command nor a rank imports from.
main()
