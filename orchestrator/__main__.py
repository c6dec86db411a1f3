import sys

from orchestrator.cli.main import program

sys.exit(program())
