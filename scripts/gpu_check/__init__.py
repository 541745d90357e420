"""The stages of `check_gpu.sh`, and what runs them."""
