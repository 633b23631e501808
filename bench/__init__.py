"""`make compare`: flash beside its peers. __main__.py says how to run it."""
