"""The rows that commands produce, and the files that store them."""
