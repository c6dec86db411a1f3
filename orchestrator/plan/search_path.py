"""Where config files are looked for, and which there are. It reads none, so that `--help` needs no YAML library."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
SUFFIXES = (".yaml", ".yml")


def places(name: str) -> list[Path]:
    """Of a group, or of a config without its suffix: the user's, then the shipped one."""
    group, _, rest = name.partition("/")
    return [base / "sweeps" / rest if group == "sweep" else base / "conf" / name for base in (Path.cwd(), SHIPPED)]


def options_in(folder: Path) -> list[str]:
    return sorted({path.stem for path in folder.glob("*") if path.suffix in SUFFIXES})


def options(group: str) -> list[str]:
    return sorted({option for folder in places(group) for option in options_in(folder)})


def groups() -> list[str]:
    return sorted({path.name for folder in places("") for path in folder.glob("*/")})


def choices() -> dict[str, list[str]]:
    """The groups that a user chooses from, with their options. A pipeline chooses its own stages."""
    return {group: found for group in groups() if group not in ("stage", "sweep") and (found := options(group))}
