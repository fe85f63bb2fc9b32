"""Git checkouts, patches, workspaces and weights."""
