"""Starting a job on many nodes, by way of DeepSpeed's launcher and SLURM."""
