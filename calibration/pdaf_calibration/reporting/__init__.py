"""Check results and HTML reports."""
