"""The files in a store directory.

An entry is first appended to `intent_log`, with its content inline. `checkpoint` later applies it to the `tables` of
the LMDB `database`, where the content becomes compressed, deduplicated `blocks`. The pre-image of a large file is
instead a file in `blobs`, which the entry names by id. `disk_space` decides when space is low, and holds a reserve.
"""
