"""The process that runs commands for one Ray worker.

It is detached from the worker and outlives it, so whatever else is killed, the command gets its grace, nothing that it
started is left behind, and a success gets its receipt.
"""
