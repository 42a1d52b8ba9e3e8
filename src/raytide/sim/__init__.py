"""The real controller in virtual time, on a cloud and a Ray that can be told to misbehave."""
