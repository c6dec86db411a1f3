# A private Ray on this machine, even where RAY_ADDRESS is set.
address: local
