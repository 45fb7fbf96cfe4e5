"""A file for each library, with all of its private names that we use and all differences between its versions."""
