"""`Report`, the result of `analyze`: printing, plotting, saving and loading."""
