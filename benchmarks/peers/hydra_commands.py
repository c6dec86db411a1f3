"""One Hydra job is one trial: four commands that do nothing, each after the one before."""

import subprocess
from pathlib import Path

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None)
def trial(config: DictConfig) -> None:
    folder = Path(config.out, str(config.n))
    folder.mkdir(parents=True)
    for name in "abcd":
        subprocess.run(["touch", folder / name], check=True)


if __name__ == "__main__":
    trial()
