"""The output of Nsight Compute (ncu): its CSV exports, its reports and its console messages."""
