"""The controller beside a head that something else has started."""
