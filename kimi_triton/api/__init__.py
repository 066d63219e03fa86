"""Routes and wire formats. Each protocol maps onto the one chat request in `service`."""
