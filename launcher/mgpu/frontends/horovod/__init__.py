"""Running a script that was written for Horovod."""
