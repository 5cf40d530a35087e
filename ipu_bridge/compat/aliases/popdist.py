"""Explain why PopDist cannot be imported."""

if __name__ == "popdist":
    raise ModuleNotFoundError(
        "ipu_bridge does not provide popdist. Remove its calls, and divide the data with "
        "Options.Distributed; see docs/poptorch.md.",
        name=__name__,
    )
