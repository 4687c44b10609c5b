"""The built-in attention engine. It needs only torch, and FlashInfer for that back end."""
