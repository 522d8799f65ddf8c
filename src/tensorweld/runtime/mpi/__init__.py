"""One rank's part in an MPI job."""
