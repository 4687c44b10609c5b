"""Monitor files: the GPU samples that `nvidia-smi --query-gpu` and `nvidia-smi dmon` write.

`smi` and `dmon` find the columns, `rows` picks out the rows, `cells` reads their numbers, and
`monitor_file` works out the GPU and the time of each row.
"""
