"""Operations on a whole store. Each uses the database, so its caller must have exclusive access to that.

`recovery` runs whenever a store is opened. `limits` decides when history has to go, `retention` which, and `removal`
deletes it. `digests` hashes new blobs, `purge` deletes content irreversibly, and `integrity` verifies all that is
stored.
"""
