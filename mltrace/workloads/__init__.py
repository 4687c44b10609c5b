"""Standalone scripts for the job's interpreter. They import no mltrace."""
