"""Stepwell inside other libraries' programs. All of it stands on `compiler/driver.py`."""
