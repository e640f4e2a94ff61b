"""Android phones in AWS Device Farm. A job is one run, on one handset."""
