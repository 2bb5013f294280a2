"""The model runner: from the scheduler's chunks to sampled tokens. `cpu` and `cuda` add what is particular to each."""
