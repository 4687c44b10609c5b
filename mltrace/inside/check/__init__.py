"""The pass of `check=true`, which runs in place of the observer, and keeps none of its promises.

It sets seeds, replaces dropout, reads tensors and overwrites weights. mltrace kills the job once
the pass has said that it is done. features/check/ reads what it records.
"""
