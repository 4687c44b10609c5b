"""Notice that a job has stalled, and take snapshots of where its processes are.

`progress` times the job's progress, `exchange` passes requests and snapshots between the nodes,
`snapshots` takes one node's snapshot, and `watcher` decides when to do what. `precautions` takes
the snapshots that explain a collective's own time-out.
"""
