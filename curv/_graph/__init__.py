"""Reading an autograd graph: walking it, finding the terms that a loss adds up, and the example of each position."""
