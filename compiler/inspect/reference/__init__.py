"""A plain evaluator for the `aten` and `kernel` levels. It shares no code with the schedules."""
