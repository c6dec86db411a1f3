"""Measurements of speed, memory and accuracy, most of them beside the tools that users would pick instead."""
