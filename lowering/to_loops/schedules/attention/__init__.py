"""The schedules for `kernel.attention`."""
