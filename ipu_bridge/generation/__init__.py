"""Generate text with a model of transformers, whose cache stays on the device."""
