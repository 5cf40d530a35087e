"""From a source model to the PopART dialect. `pipeline` lists the passes in order."""
