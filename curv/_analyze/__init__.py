"""`curv.analyze`: chooses each parameter's method, collects its rows, and turns them into a `Report`."""
