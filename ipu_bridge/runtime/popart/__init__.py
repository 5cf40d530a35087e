"""IPUs and Poplar's IPU Model, through the driver. This has run only against a test double."""
