"""The built-in stages. Each is a command: `python -m workers.sft --help`."""
