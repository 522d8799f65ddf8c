"""The part of planning that differs on a GPU: teams of threads, shared memory and costs."""
