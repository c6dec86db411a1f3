import gc
import sys

from orchestrator.cli.main import main

# A large sweep is millions of objects that stay, and Python would search them for garbage again and again.
gc.set_threshold(100_000)
sys.exit(main(sys.argv[1:]))
