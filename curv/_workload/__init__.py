"""What the user trains: parameters, batches, the loss, and rollback."""
