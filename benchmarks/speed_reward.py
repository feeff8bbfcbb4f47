def varied(completions, **kwargs):
    """Differs within every group, so that neither trainer can skip any work."""
    return [float(index % 2) for index in range(len(completions))]
