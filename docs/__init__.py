"""The manual, and the scripts that write its reference and its charts."""
