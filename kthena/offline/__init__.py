"""What the controller would do, worked out with no cluster: `validate`, `render` and `diff`."""
