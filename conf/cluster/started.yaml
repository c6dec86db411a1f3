# The cluster that `ray start` last started on this machine, or RAY_ADDRESS.
address: auto
