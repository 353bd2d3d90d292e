"""The manifest, shards, receipts and ingestion."""
