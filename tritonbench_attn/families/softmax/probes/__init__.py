"""One module for each probe of the catalog. Its `trials(scope)` yields the trials."""
