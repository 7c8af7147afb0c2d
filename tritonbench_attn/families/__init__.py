"""One folder for each kind of attention. `tritonbench_attn/family.py` says what each provides."""
