"""FBGEMM's classes and helpers, as facades. Its import paths re-export them."""
