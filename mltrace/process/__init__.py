"""Start, watch and stop a job's processes, and carry their output.

    mltrace <-- socket --> keeper --> the job and its descendants
       ^                     ^                  |
       |                     +------ pipe ------+
       +---- log file <------+

`supervised` is mltrace's end of the socket, and `keeper` is the process at the other end. In the
keeper, `spool` writes the job's output to the log. In mltrace, `echo` copies the log to the screen.
"""
