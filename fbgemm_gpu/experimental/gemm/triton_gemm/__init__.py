"""The FP8 quantizers that go with those products."""
