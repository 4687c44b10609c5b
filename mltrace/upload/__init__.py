"""The process that uploads runs to a store, and its client."""
