"""What bfloat16 and float16 share: where they may act, and the guard that watches them."""
