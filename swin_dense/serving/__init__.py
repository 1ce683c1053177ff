"""A model behind HTTP. `server` runs it, `app` has the routes, and `guard` admits requests."""
