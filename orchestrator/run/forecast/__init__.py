"""How long a launch would take: from the times on record, through the scheduler on a simulated clock."""
