"""Code that tests share. It contains no tests."""
