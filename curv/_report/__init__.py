"""What `analyze` returns, with its tables, figures and file."""
