"""A generation request on its way out: from our results to each format of reply."""
