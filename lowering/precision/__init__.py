"""The passes behind `precision=`, which store weights in fewer bits."""
