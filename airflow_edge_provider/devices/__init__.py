"""Places where a job can run, behind one interface."""
