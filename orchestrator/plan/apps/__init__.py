"""Stages with `hydra: true`: unedited `@hydra.main` apps, swept over their own settings."""
