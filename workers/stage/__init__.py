"""What every command is made of: its settings, its errors and its files."""
