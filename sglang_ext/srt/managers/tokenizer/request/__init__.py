"""A generation request on its way in: from our keys to an `ExtRequest`."""
