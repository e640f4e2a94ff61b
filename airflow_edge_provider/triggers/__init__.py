"""The one trigger, which watches a job on any remote device."""
