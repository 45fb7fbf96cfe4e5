"""From a record's fields to a document."""
