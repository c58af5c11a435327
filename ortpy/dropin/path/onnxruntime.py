"""`ortpy exec` puts this folder on PYTHONPATH, so that child processes get ortpy too."""

from ortpy.dropin import take_over

take_over()
