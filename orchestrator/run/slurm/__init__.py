"""`cluster=slurm`: one job for the whole sweep.

A launch on a login node records its segment, as any launch does, and submits a job in place of running it. Each run of
that job goes on from the last segment, as `rerun` would. So nothing is handed over but the sweep's own record.
"""
