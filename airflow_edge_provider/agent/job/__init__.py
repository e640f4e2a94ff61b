"""A job's life on the device: the server, the supervisor and the cache of files."""
