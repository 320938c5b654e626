"""The prepared data format, and a reader for each source of it: tables, CMU-MOSEI and MINE."""
