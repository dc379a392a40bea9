"""The grouped matmul: its public functions, its primitives, and their implementations."""
