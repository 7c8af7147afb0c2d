"""--dump: the tensors of a failure, and a script that reproduces it without the harness."""
