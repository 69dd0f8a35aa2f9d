"""FBGEMM's modules on stores."""
