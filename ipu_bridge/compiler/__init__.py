"""From a source and a request to an executable. Nothing here runs a graph."""
