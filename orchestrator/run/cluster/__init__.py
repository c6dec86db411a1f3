"""Ray, at arm's length: driver -> keeper -> relay -> Ray.

Only the relay imports Ray. So Ray's signal handlers, output and crashes never reach the driver, and a join that
hangs can be given up. The keeper ends whatever the relay started, even if the driver is killed.
"""
