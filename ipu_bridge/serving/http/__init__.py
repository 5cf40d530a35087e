"""Serving over HTTP, and calling a model that is served so."""
