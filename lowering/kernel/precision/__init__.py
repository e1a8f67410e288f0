"""The rewrites behind `precision=`, which store weights in fewer bits."""
