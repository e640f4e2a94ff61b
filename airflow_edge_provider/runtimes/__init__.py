"""What is special to each runtime. ``catalog`` lists them, and ``base`` has their interface."""
