"""A random config, workload and set of faults for each seed."""
