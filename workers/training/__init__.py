"""The loop, the update and the losses that every training method shares."""
