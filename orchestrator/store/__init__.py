"""Everything on disk: paths, receipts, journals, the manifest and the database."""
