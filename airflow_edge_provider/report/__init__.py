"""Pages, tables and text from records."""
