"""What the rewrites need to know about the `aten` level. Nothing here changes the IR."""
