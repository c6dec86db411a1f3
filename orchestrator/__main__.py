import gc
import sys

from orchestrator.cli.main import main

# A large sweep is millions of objects that stay, and Python would search them for garbage again and again.
gc.set_threshold(100_000)
# sqlite-utils imports pandas wherever it is installed, which takes half a second, to support types that we never store.
sys.modules["pandas"] = None  # type: ignore[assignment]
sys.exit(main(sys.argv[1:]))
